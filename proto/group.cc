#include "afdlink/proto/group.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>

#include "afdlink/base/bits.h"
#include "afdlink/base/error.h"
#include "afdlink/proto/block.h"

namespace afdlink {
namespace {

constexpr uint64_t kDenseSlack = 64 << 10;
constexpr std::array<std::string_view, 3> kFloatNames{"bfloat16", "float16", "float32"};
constexpr std::array<std::string_view, 8> kWireNames{"none", "fp8_e4m3", "fp8_e4m3_ue8m0", "fp8_e4m3fnuz",
                                                     "int8", "mxfp8",    "mxfp4",          "nvfp4"};
constexpr std::array<std::string_view, 3> kLayoutNames{"contiguous", "masked", "tokens"};

template <typename Enum>
Enum parse(std::string_view what, std::span<const std::string_view> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw InvalidArgument("{} is '{}'; choose from {}", what, name, fmt::join(names, ", "));
  return static_cast<Enum>(found - names.begin());
}

std::vector<std::vector<int>> contiguous_placement(int experts, int ranks) {
  std::vector<std::vector<int>> placement(ranks);
  for (int rank = 0, id = 0; rank < ranks; ++rank) {
    const int count = experts / ranks + (rank < experts % ranks ? 1 : 0);
    for (int i = 0; i < count; ++i) placement[rank].push_back(id++);
  }
  return placement;
}

void check_placement(const Moe& moe, int ranks) {
  if (std::ssize(moe.placement) != ranks) {
    throw InvalidArgument("placement has {} lists for {} FFN ranks", moe.placement.size(), ranks);
  }
  std::vector<int> last_holder(moe.experts, -1);
  int64_t placed = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const int id : moe.placement[rank]) {
      check_range("an expert id in placement", id, 0, moe.experts - 1);
      if (std::exchange(last_holder[id], rank) == rank) {
        throw InvalidArgument("placement lists expert {} twice for ffn {}", id, rank);
      }
    }
    placed += std::ssize(moe.placement[rank]);
  }
  check_range("the number of experts in placement", placed, 0, kMaxPlacedExperts);
  if (const auto unplaced = std::ranges::find(last_holder, -1); unplaced != last_holder.end()) {
    throw InvalidArgument("placement gives expert {} to no rank", unplaced - last_holder.begin());
  }
}

// Sorts them and drops those of one rank, so that specs that mean the same are equal.
void normalise_reduce_groups(std::vector<std::vector<int>>& groups, int ranks) {
  uint64_t listed = 0;
  for (std::vector<int>& members : groups) {
    for (const int rank : members) {
      check_range("a rank in reduce_groups", rank, 0, ranks - 1);
      if ((listed & bit(rank)) != 0) throw InvalidArgument("reduce_groups lists ffn {} twice", rank);
      listed |= bit(rank);
    }
    std::ranges::sort(members);
  }
  std::erase_if(groups, [](const std::vector<int>& members) { return members.size() < 2; });
  std::ranges::sort(groups);
}

// Every field as text, with `moe` ahead of those that exist only with it.
std::vector<std::pair<std::string, std::string>> fields(const Group& group) {
  std::vector<std::pair<std::string, std::string>> all;
  const auto add = [&](std::string name, const auto& value) { all.emplace_back(name, fmt::format("{}", value)); };
  add("attention_ranks", group.attention_ranks);
  add("ffn_ranks", group.ffn_ranks);
  add("hidden", group.hidden);
  add("max_tokens", group.max_tokens);
  add("stages", group.stages);
  add("dtype", to_string(group.dtype));
  add("request_bytes", group.request_bytes.value_or(0));
  add("reply_bytes", group.reply_bytes.value_or(0));
  add("moe", group.moe ? "given" : "absent");
  if (!group.moe) return all;
  add("experts", group.moe->experts);
  add("topk", group.moe->topk);
  add("wire", to_string(group.moe->wire));
  add("activation", group.moe->activation);
  add("reduce_groups", group.moe->reduce_groups);
  for (size_t rank = 0; rank < group.moe->placement.size(); ++rank) {
    add(fmt::format("placement[{}]", rank), fmt::format("[{}]", fmt::join(group.moe->placement[rank], ", ")));
  }
  return all;
}

}  // namespace

Group resolved(Group group) {
  check_name("the group's name", group.name);
  check_range("attention_ranks", group.attention_ranks, 1, kMaxAttentionRanks);
  check_range("ffn_ranks", group.ffn_ranks, 1, kMaxFfnRanks);
  check_range("hidden", group.hidden, 1, kMaxHidden);
  check_range("max_tokens", group.max_tokens, 1, kMaxTokens);
  check_range("stages", group.stages, 1, kMaxStages);
  if (group.moe) {
    Moe& moe = *group.moe;
    check_range("experts", moe.experts, 1, kMaxExperts);
    check_range("topk", moe.topk, 1, kMaxTopk);
    check_name("activation", moe.activation);
    if (moe.activation == "gelu_pytorch_tanh") moe.activation = "gelu_tanh";  // Transformers' name, and vLLM's.
    if (const WireFormat format = format_of(moe.wire);
        moe.wire != Wire::kUnchanged && !format.fused && group.hidden % format.scale_group != 0) {
      throw InvalidArgument("hidden is {}, and {} needs a multiple of {}", group.hidden, to_string(moe.wire),
                            format.scale_group);
    }
    if (moe.placement.empty()) moe.placement = contiguous_placement(moe.experts, group.ffn_ranks);
    check_placement(moe, group.ffn_ranks);
    normalise_reduce_groups(moe.reduce_groups, group.ffn_ranks);
  }

  const auto check_bytes = [](std::string_view what, uint64_t bytes) {
    if (bytes <= kMaxOutboxBytes) return;
    throw InvalidArgument("{} would be {} bytes, and the limit is {}; lower max_tokens, stages or the dense room", what,
                          bytes, kMaxOutboxBytes);
  };
  const uint64_t default_room = routed_layout(group).reply_bytes(group.max_tokens) + kDenseSlack;
  check_bytes("request_bytes", group.request_bytes.emplace(group.request_bytes.value_or(default_room)));
  check_bytes("reply_bytes", group.reply_bytes.emplace(group.reply_bytes.value_or(default_room)));
  check_bytes("an attention rank's outbox", outbox_layout(group, Role::kAttention).outbox_bytes());
  check_bytes("an FFN rank's outbox", outbox_layout(group, Role::kFfn).outbox_bytes());
  return group;
}

std::optional<std::string> difference(const Group& ours, const Group& theirs) {
  const auto our_fields = fields(ours);
  const auto their_fields = fields(theirs);
  const auto [our, their] = std::ranges::mismatch(our_fields, their_fields);
  if (our == our_fields.end()) return std::nullopt;
  return fmt::format("{} is {} here and {} in the running group", our->first, our->second, their->second);
}

RoutedLayout routed_layout(const Group& group) {
  return {.hidden = static_cast<uint64_t>(group.hidden),
          .topk = static_cast<uint64_t>(group.moe ? group.moe->topk : 0),
          .dtype = group.dtype,
          .wire = group.moe ? group.moe->wire : Wire::kUnchanged};
}

ReduceGroups reduce_groups(const Group& group) {
  ReduceGroups masks;
  for (int rank = 0; rank < kMaxFfnRanks; ++rank) masks[rank] = bit(rank);
  if (!group.moe) return masks;
  for (const std::vector<int>& members : group.moe->reduce_groups) {
    for (const int rank : members) {
      for (const int fellow : members) masks[rank] |= bit(fellow);
    }
  }
  return masks;
}

uint64_t fellows_of(const Group& group, Role role, int rank) {
  return role == Role::kFfn ? reduce_groups(group)[rank] & ~bit(rank) : 0;
}

uint64_t capacity(const Group& group, int ffn_rank, int align, Layout layout) {
  check_range("the FFN rank", ffn_rank, 0, group.ffn_ranks - 1);
  const Arrangement arrangement = arrangement_of(layout, align);
  if (!group.moe) return 0;
  return arrangement.capacity(static_cast<uint64_t>(group.max_tokens) * group.attention_ranks, group.moe->topk,
                              group.moe->placement[ffn_rank].size());
}

Arrangement arrangement_of(Layout layout, int align, bool column_major_scales) {
  check_range("align", align, 1, kMaxAlign);
  return {layout, static_cast<uint32_t>(align), column_major_scales};
}

void check_range(std::string_view what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) throw InvalidArgument("{} is {}; it must be from {} to {}", what, value, low, high);
}

void check_name(std::string_view what, const std::string& name, size_t max_bytes) {
  if (name.empty() || name.size() > max_bytes) {
    throw InvalidArgument("{} has {} bytes; it must have 1 to {}", what, name.size(), max_bytes);
  }
  if (std::ranges::any_of(name, [](unsigned char c) { return c < 0x20 || c == 0x7f; })) {
    throw InvalidArgument("{} holds a control character", what);
  }
}

std::string_view to_string(Role role) { return role == Role::kAttention ? "attention" : "ffn"; }
std::string_view to_string(Float type) { return kFloatNames.at(static_cast<size_t>(type)); }
std::string_view to_string(Wire wire) { return kWireNames.at(static_cast<size_t>(wire)); }
std::string_view to_string(Layout layout) { return kLayoutNames.at(static_cast<size_t>(layout)); }
Layout parse_layout(std::string_view name) { return parse<Layout>("layout", kLayoutNames, name); }
Float parse_float(std::string_view name) { return parse<Float>("dtype", kFloatNames, name); }
Wire parse_wire(std::string_view name) { return parse<Wire>("wire", kWireNames, name); }
std::string rank_name(Role role, int rank) { return fmt::format("{} {}", to_string(role), rank); }

}  // namespace afdlink
