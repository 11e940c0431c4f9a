// The spec that the ranks of a group agree on.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "afdlink/proto/layout.h"

namespace afdlink {

inline constexpr int kMaxHidden = 1 << 20;
inline constexpr int kMaxTokens = 1 << 20;
inline constexpr int kMaxExperts = 1 << 14;
inline constexpr int kMaxPlacedExperts = 1 << 16;  // Counting replicas.
inline constexpr int kMaxAlign = 1024;
inline constexpr size_t kMaxNameBytes = 128;
inline constexpr uint64_t kMaxOutboxBytes = uint64_t{256} << 30;

enum class Role : uint8_t { kAttention, kFfn };

constexpr Role other(Role role) { return role == Role::kAttention ? Role::kFfn : Role::kAttention; }

struct Moe {
  int experts = 0;
  int topk = 0;
  Wire wire = Wire::kUnchanged;
  // Each FFN rank's expert ids. An id on several ranks has replicas. Empty deals out contiguous runs.
  std::vector<std::vector<int>> placement;
  std::string activation = "silu";  // Only compared between ranks, so any name will do.
  // Disjoint lists of FFN ranks, usually those of a node, whose replies are summed before they travel.
  std::vector<std::vector<int>> reduce_groups;
};

struct Group {
  std::string name;
  int attention_ranks = 1;
  int ffn_ranks = 1;
  int hidden = 0;
  int max_tokens = 0;
  int stages = 3;
  Float dtype = Float::kBfloat16;
  std::optional<Moe> moe;
  // Room for the tensors of one dense request or reply. By default `max_tokens` rows plus 64 KiB.
  std::optional<uint64_t> request_bytes;
  std::optional<uint64_t> reply_bytes;

  int ranks(Role role) const { return role == Role::kAttention ? attention_ranks : ffn_ranks; }
};

// Fills in the defaults. Throws InvalidArgument if the spec is not valid.
Group resolved(Group group);

// The functions below take resolved groups.

// Names the first field in which they differ, with both values. Empty if they agree.
std::optional<std::string> difference(const Group& ours, const Group& theirs);

// In a group without `moe`, topk is zero.
RoutedLayout routed_layout(const Group& group);

// For each FFN rank, the ranks of its reduce group, or else only itself.
ReduceGroups reduce_groups(const Group& group);

// The other members of a rank's reduce group.
uint64_t fellows_of(const Group& group, Role role, int rank);

// The most rows that a batch on this FFN rank can have.
uint64_t capacity(const Group& group, int ffn_rank, int align = 1, Layout layout = Layout::kContiguous);
// Throws InvalidArgument if `align` is out of range.
Arrangement arrangement_of(Layout layout, int align, bool column_major_scales = false);

// Throws InvalidArgument unless low <= value <= high.
void check_range(std::string_view what, int64_t value, int64_t low, int64_t high);
// A name is any text without control characters, so that it cannot forge a line of a log.
void check_name(std::string_view what, const std::string& name, size_t max_bytes = kMaxNameBytes);

std::string_view to_string(Role role);
std::string_view to_string(Float type);
std::string_view to_string(Wire wire);
std::string_view to_string(Layout layout);
Layout parse_layout(std::string_view name);
Float parse_float(std::string_view name);
Wire parse_wire(std::string_view name);
std::string rank_name(Role role, int rank);  // "ffn 3"

}  // namespace afdlink
