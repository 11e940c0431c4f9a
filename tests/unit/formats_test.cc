// The group spec, the block layout and the dense format.
#include "afdlink/proto/dense.h"
#include "afdlink/proto/messages.h"
#include "support/expect.h"

namespace afdlink::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

Group spec() {
  return {.name = "g", .ffn_ranks = 3, .hidden = 7168, .max_tokens = 128, .moe = Moe{.experts = 8, .topk = 2}};
}

Group with_placement(std::vector<std::vector<int>> placement) {
  Group group = spec();
  group.moe = Moe{.experts = 3, .topk = 2, .placement = std::move(placement)};
  return resolved(group);
}

TEST(Spec, DealsContiguousRunsAndSurvivesAMessage) {
  const Group group = resolved(spec());
  EXPECT_THAT(group.moe.value_or(Moe{}).placement,
              ElementsAre(ElementsAre(0, 1, 2), ElementsAre(3, 4, 5), ElementsAre(6, 7)));
  EXPECT_EQ(group.request_bytes, 128 * 7168 * 2 + 65536);
  EXPECT_EQ(difference(std::get<Claim>(decode(encode(Claim{group}))).group, group), std::nullopt);
}

TEST(Spec, RefusesBadPlacements) {
  EXPECT_ERROR(InvalidArgument, with_placement({{0}, {1, 2}}), "2 lists for 3");
  EXPECT_ERROR(InvalidArgument, with_placement({{0}, {1}, {3}}), "is 3", "0 to 2");
  EXPECT_ERROR(InvalidArgument, with_placement({{0, 0}, {1}, {2}}), "expert 0 twice");
  EXPECT_ERROR(InvalidArgument, with_placement({{0}, {2}, {}}), "expert 1 to no rank");
}

TEST(Spec, NamesAreTextWithoutControlCharacters) {
  Group group = spec();
  group.name = "../模型 \"a\" {} %s";
  EXPECT_EQ(std::get<Claim>(decode(encode(Claim{resolved(group)}))).group.name, group.name);
  group.name = "a\nb";
  EXPECT_ERROR(InvalidArgument, resolved(group), "control character");
  group.name = std::string(129, 'a');
  EXPECT_ERROR(InvalidArgument, resolved(group), "129", "128");
  group.name = "\xff";
  EXPECT_ERROR(InvalidArgument, encode(Claim{group}), "UTF-8");
}

TEST(Spec, DifferenceNamesTheField) {
  Group other = spec();
  other.moe.reset();
  EXPECT_THAT(difference(resolved(other), resolved(spec())), Optional(HasSubstr("moe is absent here and given")));
  EXPECT_THAT(difference(with_placement({{0}, {1}, {2}}), with_placement({{0}, {2}, {1}})),
              Optional(HasSubstr("placement[1] is [1] here and [2]")));
}

TEST(Spec, SizesPassTwoToThe31) {
  Group group = spec();
  group.max_tokens = 299594;
  group.moe = Moe{.experts = 8, .topk = 2, .wire = Wire::kFp8E4m3};
  EXPECT_EQ(routed_layout(group).reply_bytes(299594), 4294979584);
  EXPECT_EQ(routed_layout(group).request_bytes(299594), 4793536 + uint64_t{299594} * 7424);
  EXPECT_EQ(outbox_layout(resolved(group), Role::kFfn).outbox_bytes(), 3 * uint64_t{4295098368});
  group.attention_ranks = 64;
  EXPECT_ERROR(InvalidArgument, resolved(group), "824658886656 bytes");
}

TEST(Spec, CapacityFollowsTheFormula) {
  Group group = spec();
  group.attention_ranks = 5;
  group.moe = Moe{.experts = 8, .topk = 8};
  EXPECT_EQ(capacity(resolved(group), 2), 128 * 5 * 2);
  EXPECT_EQ(capacity(resolved(group), 0, 128), 2304);  // 1920 + 3 * 127, rounded up.
}

TEST(Slot, HidesAHeaderThatWasNeverWrittenOrIsTooLong) {
  HeaderSlot slot{};
  Header header;
  EXPECT_EQ(slot.read(header), 0);
  header.sequence = 5;
  slot.publish(header);
  Header copy;
  EXPECT_EQ(slot.read(copy), 2);
  EXPECT_EQ(copy.sequence, 5);
  reinterpret_cast<uint8_t*>(&slot)[8 + Header::kFixedWords * 8 - 1] = 255;  // detail_words
  EXPECT_EQ(slot.read(copy), 0);
}

TEST(DenseFormat, HeaderThatPointsOutsideItsBlockIsRefused) {
  std::vector<std::byte> block(dense_block_bytes(64));
  const std::array<int32_t, 6> values{};
  const std::array<Tensor, 1> tensors{{{values.data(), kInt32, {2, 3}}}};
  Header good;
  DensePlan(tensors, block.data(), 64, "room").write(good);
  std::array<Tensor, kMaxTensors> read;
  const auto accepts = [&](const auto& damage) {
    Header header = good;
    damage(header);
    return read_dense(header, block.data(), block.size(), read);
  };
  EXPECT_TRUE(accepts([](Header&) {}));
  EXPECT_FALSE(accepts([](Header& header) { header.count = 2; }));
  EXPECT_FALSE(accepts([](Header& header) { header.count = 9; }));
  EXPECT_FALSE(accepts([](Header& header) { header.payload_bytes = 1 << 20; }));
  EXPECT_FALSE(accepts([](Header& header) { header.detail_words = 2; }));
  EXPECT_FALSE(accepts([](Header& header) { header.detail[1] = 3; }));
  EXPECT_FALSE(accepts([](Header& header) { header.detail[1] = -1; }));
  EXPECT_FALSE(accepts([](Header& header) { header.detail[1] = header.detail[2] = uint64_t{1} << 32; }));
}

}  // namespace
}  // namespace afdlink::test
