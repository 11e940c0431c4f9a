// The C ABI, on the CPU and on the emulation, whose device memory is the host's.
#include <afdlink/afdlink.h>

#include <cmath>

#include "../../client/c/examples/fused_expert.h"
#include "support/cluster.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

#define ASSERT_OK(call) ASSERT_EQ(call, AFDLINK_OK) << afdlink_error()
#define EXPECT_STATUS(status, call, text) \
  EXPECT_EQ(call, status);                \
  EXPECT_THAT(afdlink_error(), HasSubstr(text))

class CAbi : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    group_.name = "c";
    group_.hidden = 2;
    group_.max_tokens = 4;
    group_.dtype = "float32";
    group_.experts = 3;
    group_.topk = 2;
    group_.placement = kPlacement.data();
    group_.placement_starts = kStarts.data();
    options_.socket = cluster_.sockets()[0].c_str();
    options_.device = GetParam();
    options_.timeout = kLong.count();
    ASSERT_OK(afdlink_attention_open(&group_, 0, &options_, &attention_));
    ASSERT_OK(afdlink_ffn_open(&group_, 0, &options_, &ffn_));
    ASSERT_OK(afdlink_wait_ready(attention_, AFDLINK_DEFAULT));
    ASSERT_OK(afdlink_wait_ready(ffn_, AFDLINK_DEFAULT));
  }

  void TearDown() override {
    afdlink_batch_free(batch_);
    afdlink_free(ffn_);
    afdlink_free(attention_);
  }

  static bool on_gpu() { return GetParam() != std::string_view("cpu"); }

  afdlink_status dispatch() {
    std::array x{1.0F, 2.0F, 3.0F, 4.0F}, weights{0.5F, 0.25F, 1.0F, 0.0F};
    std::array ids{0, 2, 1, -1};
    const afdlink_tensor values{x.data(), AFDLINK_FLOAT32, 2, {2, 2}}, chosen{ids.data(), AFDLINK_INT32, 2, {2, 2}},
        shares{weights.data(), AFDLINK_FLOAT32, 2, {2, 2}};
    return afdlink_dispatch(attention_, nullptr, 1, 7, &values, &chosen, &shares, nullptr);
  }

  // On a GPU, a failure shows in the next call.
  afdlink_status combine(double timeout = AFDLINK_DEFAULT) {
    const afdlink_tensor out{result_.data(), AFDLINK_FLOAT32, 2, {2, 2}};
    const afdlink_status status = afdlink_combine(attention_, nullptr, 1, &out, timeout);
    return status != AFDLINK_OK ? status : afdlink_check(attention_);
  }

  static constexpr std::array kPlacement{2, 0, 1};
  static constexpr std::array kStarts{0, 3};
  LocalCluster cluster_{{.executable = AFDLINK_EXECUTABLE, .transport = "tcp", .log_level = "error"}};
  afdlink_group group_ = AFDLINK_GROUP_INIT;
  afdlink_options options_ = AFDLINK_OPTIONS_INIT;
  afdlink_rank* attention_ = nullptr;
  afdlink_rank* ffn_ = nullptr;
  afdlink_batch* batch_ = nullptr;
  std::array<float, 4> result_{};
  std::array<int64_t, 8> index_{};
};
INSTANTIATE_TEST_SUITE_P(Emulated, CAbi, ::testing::Values("cpu", "emulated32"),
                         [](const auto& test) { return test.param; });

TEST_P(CAbi, RoutedBatchIsReadAndAnswered) {
  ASSERT_OK(dispatch());
  afdlink_request open{};
  int32_t count = 0;
  ASSERT_OK(afdlink_pending(ffn_, &open, 1, &count));
  EXPECT_THAT((std::array{count, open.sender, open.stage, open.layer}), ElementsAre(1, 0, 1, 7));
  ASSERT_OK(afdlink_receive(ffn_, nullptr, nullptr, &batch_));
  ASSERT_OK(afdlink_put_back(ffn_, batch_));
  afdlink_batch_free(batch_);
  ASSERT_OK(afdlink_receive(ffn_, nullptr, nullptr, &batch_));
  EXPECT_THAT(std::vector(batch_->experts, batch_->experts + batch_->expert_count), ElementsAre(2, 0, 1));

  afdlink_destination place = AFDLINK_DESTINATION_INIT;
  ASSERT_OK(afdlink_get_shapes(ffn_, nullptr, batch_, &place));
  std::vector<float> rows(2 * batch_->rows);
  place.tokens.data = rows.data();
  place.index.data = index_.data();
  ASSERT_OK(afdlink_read(ffn_, nullptr, batch_, &place));
  EXPECT_THAT(index_, ElementsAre(0, 1, 2, 1, 1, 1, 1, 7));
  ASSERT_OK(afdlink_respond(ffn_, nullptr, batch_, &place.tokens));
  ASSERT_OK(combine());
  EXPECT_THAT(result_, ElementsAre(0.75F, 1.5F, 3, 4));
  afdlink_timings timings;
  ASSERT_OK(afdlink_get_timings(attention_, 1, &timings));
  EXPECT_EQ(timings.ranks, 1);
  EXPECT_GT(timings.compute[0], 0);
  EXPECT_GT(timings.total, timings.pack + timings.compute[0]);
}

TEST_P(CAbi, ReduceGroupsAreRanksWithTheSameNumber) {
  afdlink_group group = group_;
  group.name = "summed", group.ffn_ranks = 3, group.placement = nullptr;
  const auto open = [&](int32_t rank, std::array<int32_t, 3> numbers, afdlink_rank** result) {
    group.reduce_groups = numbers.data();
    return afdlink_ffn_open(&group, rank, &options_, result);
  };
  afdlink_rank *first = nullptr, *second = nullptr;
  ASSERT_OK(open(0, {7, -1, 7}, &first));
  EXPECT_STATUS(AFDLINK_SPEC_MISMATCH, open(1, {0, 0, -1}, &second), "[[0, 1]] here and [[0, 2]]");
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, open(1, {0, 64, 0}, &second), "reduce_groups is 64");
  afdlink_free(first);
}

TEST_P(CAbi, FusedKernelServesABatchThroughItsPlan) {
  ASSERT_OK(dispatch());
  if (on_gpu()) {
    afdlink_receive_options lockstep = AFDLINK_RECEIVE_OPTIONS_INIT;
    lockstep.stage = 1;
    afdlink_destination place = AFDLINK_DESTINATION_INIT;
    ASSERT_OK(afdlink_get_shapes(ffn_, &lockstep, nullptr, &place));
    std::array<afdlink_source, 8> sources{};
    place.sources = {sources.data(), AFDLINK_INT32, 2, {place.tokens.shape[0], 2}};
    place.index.data = index_.data();
    ASSERT_OK(afdlink_receive_into(ffn_, nullptr, &lockstep, &place, &batch_));
  } else {
    ASSERT_OK(afdlink_receive(ffn_, nullptr, nullptr, &batch_));
  }
  const afdlink_plan* plan = nullptr;
  ASSERT_OK(afdlink_get_plan(ffn_, batch_, &plan));
  for (int32_t token = 0; token < plan->max_tokens; ++token) fused_expert(plan, batch_->experts, 0, token, 0, 1);
  ASSERT_OK(afdlink_commit(ffn_, nullptr, batch_));
  ASSERT_OK(combine());
  EXPECT_THAT(result_, ElementsAre(1.25F, 2.5F, 6, 8));
}

TEST_P(CAbi, DenseTensorsInPlaceAndCopied) {
  afdlink_tensor request{nullptr, AFDLINK_INT32, 1, {1}};
  ASSERT_OK(afdlink_reserve_request(attention_, 0, &request, 1));
  *static_cast<int32_t*>(request.data) = 41;
  const int32_t to = 0;
  ASSERT_OK(afdlink_send(attention_, nullptr, 0, 0, &request, 1, &to, 1));
  ASSERT_OK(afdlink_receive(ffn_, nullptr, nullptr, &batch_));
  int32_t number = 0;
  afdlink_message copy = batch_->messages[0];
  copy.tensors[0].data = &number;
  afdlink_destination place = AFDLINK_DESTINATION_INIT;
  place.messages = &copy;
  place.message_count = 1;
  place.index = {index_.data(), AFDLINK_INT64, 1, {8}};
  ASSERT_OK(afdlink_read(ffn_, nullptr, batch_, &place));

  afdlink_message reply = copy;
  ASSERT_OK(afdlink_reserve_reply(ffn_, batch_, 0, reply.tensors, 1));
  *static_cast<int32_t*>(reply.tensors[0].data) = number + 1;
  ASSERT_OK(afdlink_respond_dense(ffn_, nullptr, batch_, &reply, 1));
  const afdlink_message* replies = nullptr;
  int32_t count = 0;
  ASSERT_OK(afdlink_wait_borrowed(attention_, nullptr, 0, &replies, &count, AFDLINK_DEFAULT));
  ASSERT_EQ(count, 1);
  if (on_gpu()) {
    ASSERT_OK(afdlink_wait(attention_, nullptr, 0, &copy, 1, AFDLINK_DEFAULT));
  }
  EXPECT_EQ(on_gpu() ? number : *static_cast<const int32_t*>(replies[0].tensors[0].data), 42);
}

TEST_P(CAbi, ErrorsHaveAStatusAndAMessage) {
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, combine(), "no open request");
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, afdlink_cancel(ffn_, nullptr, 0), "for an attention rank");
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, afdlink_check(nullptr), "rank is null");
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, afdlink_send(attention_, nullptr, 0, 0, nullptr, 9, nullptr, -1), "is 9");
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, afdlink_wait_ready(ffn_, NAN), "timeout is nan");
  ASSERT_OK(dispatch());
  EXPECT_STATUS(AFDLINK_TIMEOUT, combine(0), "ffn 0");
  ASSERT_OK(afdlink_receive(ffn_, nullptr, nullptr, &batch_));
  afdlink_destination place = AFDLINK_DESTINATION_INIT;
  place.index = {index_.data(), AFDLINK_INT64, 1, {8}};
  ASSERT_OK(afdlink_read(ffn_, nullptr, batch_, &place));
  ASSERT_OK(afdlink_fail(ffn_, nullptr, batch_, "no luck"));
  EXPECT_STATUS(AFDLINK_REMOTE_ERROR, combine(), "no luck");
  ASSERT_OK(afdlink_cancel(attention_, nullptr, 1));

  afdlink_rank* other = nullptr;
  group_.hidden = 3;
  EXPECT_STATUS(AFDLINK_SPEC_MISMATCH, afdlink_ffn_open(&group_, 0, &options_, &other), "hidden");
  ++group_.size;
  EXPECT_STATUS(AFDLINK_INVALID_ARGUMENT, afdlink_ffn_open(&group_, 0, &options_, &other), "_INIT");
  ASSERT_OK(dispatch());
  ASSERT_OK(afdlink_close(ffn_));
  EXPECT_STATUS(AFDLINK_PEER_LOST, combine(), "ffn 0");
  EXPECT_STATUS(AFDLINK_UNAVAILABLE, afdlink_check(ffn_), "closed");
}

TEST(CQueries, AShorterStructGetsTheDefaultsOfItsMissingFields) {
  afdlink_group group = AFDLINK_GROUP_INIT;
  group.name = "c";
  group.hidden = 256;
  group.max_tokens = 10;
  group.experts = 4;
  group.topk = 2;
  group.wire = "not read";
  group.size = offsetof(afdlink_group, wire);
  int64_t rows = 0;
  ASSERT_OK(afdlink_capacity(&group, 0, AFDLINK_MASKED, 4, &rows));
  EXPECT_EQ(rows, 48);
  afdlink_row_format format{};
  ASSERT_OK(afdlink_get_row_format(&group, &format));
  EXPECT_EQ(format.value_bytes, 512);
}

}  // namespace
}  // namespace afdlink::test
