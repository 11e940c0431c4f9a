#include "afdlink/daemon/cli/workload.h"

#include "support/expect.h"

namespace afdlink::test {
namespace {

Group with_activation(const char* name) {
  return resolved({.name = "g", .hidden = 1, .max_tokens = 1, .moe = Moe{.experts = 1, .topk = 1, .activation = name}});
}

// The values are PyTorch's, at a gate of 1.5 and an up of -2.
TEST(BuiltInExperts, HaveVllmsActivations) {
  for (const auto& [name, value] :
       {std::pair("silu", 1.2263617F), {"gelu", 1.3997892F}, {"gelu_tanh", 1.3995715F}, {"relu2", 2.25F}}) {
    EXPECT_NEAR(workload::activation_of(with_activation(name))(1.5F, -2), -2 * value, 1e-6) << name;
    EXPECT_NEAR(workload::activation_of(with_activation((name + std::string("_no_mul")).c_str()))(1.5F, -2), value,
                1e-6)
        << name;
  }
  EXPECT_EQ(workload::activation_of(with_activation("relu2"))(-1, 1), 0);
  const workload::Activation clamped = workload::activation_of(with_activation("swigluoai"));
  EXPECT_NEAR(clamped(1.5F, -2), -1.3916622F, 1e-6);
  EXPECT_NEAR(clamped(9, 9), 55.999626F, 1e-4);
  EXPECT_EQ(with_activation("gelu_pytorch_tanh").moe->activation, "gelu_tanh");
}

TEST(BuiltInExperts, NameTheirActivationsWhenGivenAnother) {
  EXPECT_ERROR(InvalidArgument, workload::activation_of(with_activation("situ")), "'situ'", "silu, gelu", "swigluoai");
}

}  // namespace
}  // namespace afdlink::test
