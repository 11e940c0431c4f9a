// One cell of the matrix, as matrix.py spells it out, and the memory that all of its contestants use alike.
#pragma once

#include <cmath>
#include <numeric>
#include <random>

#include "harness.h"

namespace afdlink::bench {

using Bytes = std::span<std::byte>;

struct Cell : Run {
  using Run::Run;

  const std::string& field(std::string_view key) const {
    return arguments.at(std::ranges::find(arguments, fmt::format("--{}", key)) - arguments.begin() + 1);
  }
  const std::string& socket(Role role) const { return field(fmt::format("{}-socket", to_string(role))); }

  bool routed = field("exchange") == "routed";
  bool over_socket = field("interface") == "socket";
  ReceiveOptions options{
      .stage = 0, .layout = parse_layout(field("layout")), .column_major_scales = field("scales") == "column_major"};
  Group group = resolved({.name = fmt::format("matrix{}", ::getpid()),
                          .attention_ranks = std::stoi(field("attention")),
                          .ffn_ranks = std::stoi(field("ffn")),
                          .hidden = hidden,
                          .max_tokens = tokens,
                          .stages = 1,
                          .moe = Moe{workload::kExperts, std::stoi(field("topk")), parse_wire(field("wire"))}});
  RoutedLayout layout = routed_layout(group);
  uint64_t wire_row_bytes = layout.value_bytes() + layout.scale_bytes();

  // Skewed, expert e is drawn in proportion to (e + 1)^-1.5, which also crowds the first FFN rank.
  workload::Tokens routing(int sender) const {
    workload::Tokens own({.hidden = 1, .moe = group.moe}, tokens, sender + 1);
    if (field("routing") != "skewed") return own;
    std::mt19937_64 random(sender + 1);
    std::discrete_distribution<int32_t> draw(own.experts, 0, own.experts,
                                             [](double middle) { return std::pow(middle + 0.5, -1.5); });
    for (auto first = own.ids.begin(); first != own.ids.end(); first += own.topk) {
      for (auto id = first; id != first + own.topk; ++id) {
        do {
          *id = draw(random);
        } while (std::find(first, id, *id) != id);
      }
    }
    return own;
  }

  // For each expert of an FFN rank, its rows from this sender; and last, the tokens that have any there.
  std::vector<int64_t> load(int sender, int ffn) const {
    const std::vector<int>& experts = group.moe->placement[ffn];
    const workload::Tokens own = routing(sender);
    std::vector<int64_t> counts(experts.size() + 1);
    for (int64_t pick = 0, last_token = -1; pick < std::ssize(own.ids); ++pick) {
      if (own.ids[pick] < experts.front() || own.ids[pick] > experts.back()) continue;
      ++counts[own.ids[pick] - experts.front()];
      counts.back() += std::exchange(last_token, pick / own.topk) != pick / own.topk;
    }
    return counts;
  }
};

inline uint64_t size_of(const Tensor& tensor) { return byte_size(tensor.dtype, tensor.shape).value_or(0); }
inline Tensor tensor_of(Bytes bytes) { return {bytes.data(), kUint8, {std::ssize(bytes)}}; }

// An attention rank's own memory.
struct Sender {
  Sender(const Cell& cell, int rank)
      : routing(cell.routing(rank)),
        rows(buffer(cell.reply_bytes)),
        result(buffer(cell.reply_bytes * (cell.over_socket && !cell.routed ? cell.group.ffn_ranks : 1))),
        input(cell.layout, rows.data(), cell.tokens),
        out{result.data(), kBfloat16, {cell.tokens, cell.hidden}},
        given(rows.data(), !cell.routed   ? cell.request_bytes
                           : input.scales ? cell.tokens * cell.wire_row_bytes
                                          : rows.size()) {
    const workload::Tokens one(cell.group, 1, 1);
    for (int token = 0; token < cell.tokens; ++token)
      std::ranges::copy(one.values, rows.data() + cell.layout.reply_bytes(token));
  }

  void write() const { dirty(given.data(), given.size()); }
  void read() const { touch(result.data(), result.size()); }

  workload::Tokens routing;
  Mapping rows;
  Mapping result;
  workload::Input input;
  MutableTensor out;
  Bytes given;  // What it sends.
};

// An FFN rank's own memory. The experts' work is left out, and every batch is the same.
struct Server {
  Server(const Cell& cell, int rank) {
    const int64_t room = int64_t{cell.tokens} * cell.group.attention_ranks;
    std::vector<int64_t> counts(cell.group.moe->placement[rank].size() + 1);
    for (int sender = 0; sender < cell.group.attention_ranks; ++sender)
      std::ranges::transform(counts, cell.load(sender, rank), counts.begin(), std::plus());
    const int64_t tokens = counts.back();
    counts.pop_back();
    const bool masked = cell.options.layout == Layout::kMasked;
    used_rows = cell.options.layout == Layout::kTokens ? tokens : std::reduce(counts.begin(), counts.end());
    const RowShapes shapes(cell.layout, counts.size(),
                           arrangement_of(cell.options.layout, 1, cell.options.column_major_scales),
                           masked ? room * counts.size() : used_rows);
    like = shapes.tensors();
    outputs = Mapping::anonymous(cell.routed ? cell.layout.reply_bytes(shapes.rows()) : cell.reply_bytes);
    y = {outputs.data(), kBfloat16, shapes.outputs()};
    // Only the rows in use: a masked batch has gigabytes of others.
    for (size_t expert = 0; cell.routed && masked && expert < counts.size(); ++expert)
      slabs.emplace_back(outputs.data() + cell.layout.reply_bytes(expert * room),
                         cell.layout.reply_bytes(counts[expert]));
    if (slabs.empty()) slabs.emplace_back(outputs.data(), outputs.size());
    for (const Bytes slab : slabs) std::ranges::fill(slab, std::byte{0x3f});
  }

  // A dense reply, which goes to every sender.
  Tensor write() const {
    dirty(outputs.data(), outputs.size());
    return tensor_of(slabs[0]);
  }

  int64_t used_rows;
  RowTensors like;
  Mapping outputs;
  Tensor y;
  std::vector<Bytes> slabs;
};

template <typename Memory>
std::vector<Memory> memory_of(const Cell& cell, int ranks) {
  std::vector<Memory> all;
  all.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) all.emplace_back(cell, rank);
  return all;
}

// Side 0 plays every attention rank and side 1 every FFN rank, in turn on one thread, so that no time goes to switching
// between ranks. Each is called with its ranks' memory and a function that repeats its step.
void time_sides(const Cell& cell, const auto& attention, const auto& ffn) {
  move_to_side(1);
  ChildProcess child([&] {
    ffn(memory_of<Server>(cell, cell.group.ffn_ranks), [](const auto& step) {
      while (true) step();
    });
  });
  move_to_side(0);
  attention(memory_of<Sender>(cell, cell.group.attention_ranks), [&](const auto& round_trip) {
    measure_for(Seconds(std::stod(cell.field("seconds"))), round_trip).print();
    child.end(SIGKILL);
  });
}

}  // namespace afdlink::bench
