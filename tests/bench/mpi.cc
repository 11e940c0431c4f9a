// Both exchanges with MPI, under `mpirun -n 2`: rank 0 is attention and rank 1 is FFN.
//
// The routed one moves what afdlink moves, a row per token each way, with MPI_Alltoallv. Its four steps are plain
// loops, written so that the compiler can vectorise them. The case `fan-out` takes `-n 9`, for eight FFN ranks.
#include <mpi.h>

#include <numeric>

#include "afdlink/daemon/cli/workload.h"
#include "afdlink/kernels/numbers.h"
#include "harness.h"

namespace afdlink::bench {
namespace {

using kernels::from_bfloat16;
using kernels::to_bfloat16;

void dense(const Run& run, int side) {
  const Mapping outgoing = buffer(side == 0 ? run.request_bytes : run.reply_bytes);
  const Mapping incoming = buffer(side == 0 ? run.reply_bytes : run.request_bytes);
  const auto send = [&] {
    dirty(outgoing.data(), outgoing.size());
    MPI_Send(outgoing.data(), static_cast<int>(outgoing.size()), MPI_BYTE, 1 - side, 0, MPI_COMM_WORLD);
  };
  const auto receive = [&] {
    MPI_Recv(incoming.data(), static_cast<int>(incoming.size()), MPI_BYTE, 1 - side, 0, MPI_COMM_WORLD,
             MPI_STATUS_IGNORE);
    touch(incoming.data(), incoming.size());
  };
  if (side == 0) {
    run.measure([&] { send(), receive(); });
  } else {
    run.repeat([&] { receive(), send(); });
  }
}

class Routed {
 public:
  Routed(const Run& run, int side)
      : run_(run), side_(side), group_(run.routed_group()), layout_(routed_layout(group_)) {}

  void attention() {
    const workload::Tokens tokens(group_, run_.tokens, 1);
    const Mapping x = buffer(run_.reply_bytes);
    const Mapping y = buffer(run_.reply_bytes);
    std::ranges::copy(tokens.values, x.data());
    run_.measure([&] {
      dirty(x.data(), x.size());
      pack(tokens, reinterpret_cast<const uint16_t*>(x.data()));
      exchange_counts(run_.tokens);
      all_to_all(requests_, 0, layout_.request_bytes(run_.tokens));
      all_to_all(replies_, 1, layout_.reply_bytes(run_.tokens));
      for (int64_t token = 0; token < run_.tokens; ++token) {
        std::ranges::fill(sum_, 0);
        add(row_of(replies_, token), 1);
        round_into(row_of(y, token));
      }
      touch(y.data(), y.size());
    });
  }

  void ffn() {
    const Mapping outputs = expert_outputs(group_);
    const Mapping values = buffer(capacity(group_, 0) * layout_.value_bytes());
    const Mapping scales = buffer(capacity(group_, 0) * layout_.scale_bytes());
    run_.repeat([&] {
      const int tokens = exchange_counts(0);
      all_to_all(requests_, 0, layout_.request_bytes(tokens));
      permute(values.data(), scales.data());
      for (int64_t token = 0; token < tokens; ++token) {
        std::ranges::fill(sum_, 0);
        for (uint64_t i = token * layout_.topk; i < (token + 1) * layout_.topk; ++i) {
          add(row_of(outputs, rows_[i]), routes()[i].weight);
        }
        round_into(row_of(replies_, token));
      }
      all_to_all(replies_, 1, layout_.reply_bytes(tokens));
    });
  }

 protected:
  Route* routes() const { return reinterpret_cast<Route*>(requests_.data()); }
  std::byte* request_row(uint64_t token) const {
    return requests_.data() + layout_.rows_offset(run_.tokens) + token * layout_.row_stride();
  }
  uint16_t* row_of(const Mapping& rows, int64_t row) const {
    return reinterpret_cast<uint16_t*>(rows.data()) + row * run_.hidden;
  }

  void pack(const workload::Tokens& tokens, const uint16_t* __restrict x) const {
    for (size_t i = 0; i < tokens.ids.size(); ++i)
      routes()[i] = {0, static_cast<uint16_t>(tokens.ids[i]), tokens.weights[i]};
    for (int token = 0; token < run_.tokens; ++token) {
      auto* __restrict values = reinterpret_cast<uint8_t*>(request_row(token));
      auto* scales = reinterpret_cast<float*>(request_row(token) + layout_.scales_offset());
      for (uint64_t left = run_.hidden; left != 0;) {
        const uint64_t count = std::min(kScaleGroup, left);
        uint16_t largest = 0;
        for (uint64_t i = 0; i < count; ++i) largest = std::max<uint16_t>(largest, x[i] & 0x7fff);
        const kernels::Scaling scale(Wire::kFp8E4m3, uint32_t{largest} << 16);
        for (uint64_t i = 0; i < count; ++i) values[i] = kernels::to_fp8(from_bfloat16(x[i]) * scale.factor);
        *scales++ = kernels::float_of(scale.stored);
        x += count, values += count, left -= count;
      }
    }
  }

  void permute(std::byte* values, std::byte* scales) {
    std::array<int64_t, 256> next{};
    for (size_t i = 0; i < rows_.size(); ++i) ++next[routes()[i].local_expert];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});
    for (size_t i = 0; i < rows_.size(); ++i) {
      const int64_t row = rows_[i] = next[routes()[i].local_expert]++;
      const std::byte* source = request_row(i / layout_.topk);
      std::memcpy(values + row * layout_.value_bytes(), source, layout_.value_bytes());
      std::memcpy(scales + row * layout_.scale_bytes(), source + layout_.scales_offset(), layout_.scale_bytes());
    }
  }

  void add(const uint16_t* row, float weight) {
    for (size_t i = 0; i < sum_.size(); ++i) sum_[i] += weight * from_bfloat16(row[i]);
  }

  void round_into(uint16_t* row) const {
    for (size_t i = 0; i < sum_.size(); ++i) row[i] = to_bfloat16(sum_[i]);
  }

  // The FFN side must learn how many rows come.
  int exchange_counts(int own) const {
    const std::array outgoing{own, own};
    std::array<int, 2> incoming{};
    MPI_Alltoall(outgoing.data(), 1, MPI_INT, incoming.data(), 1, MPI_INT, MPI_COMM_WORLD);
    return incoming[1 - side_];
  }

  void all_to_all(const Mapping& memory, int from, uint64_t bytes) const {
    std::array<int, 2> sent{}, received{}, offsets{};
    (side_ == from ? sent : received)[1 - side_] = static_cast<int>(bytes);
    std::byte unused{};
    MPI_Alltoallv(side_ == from ? memory.data() : &unused, sent.data(), offsets.data(), MPI_BYTE,
                  side_ == from ? &unused : memory.data(), received.data(), offsets.data(), MPI_BYTE, MPI_COMM_WORLD);
  }

  const Run& run_;
  const int side_;
  const Group group_;
  const RoutedLayout layout_;
  const Mapping requests_ = buffer(layout_.request_bytes(run_.tokens));
  const Mapping replies_ = buffer(layout_.reply_bytes(run_.tokens));
  std::vector<float> sum_ = std::vector<float>(run_.hidden);
  std::vector<int64_t> rows_ = std::vector<int64_t>(run_.tokens * layout_.topk);
};

// A token goes once to each FFN rank that has an expert of its, and comes back once from each. There is one message
// each way for each rank, which starts as soon as it is ready, and no exchange of counts.
class FanOut : Routed {
 public:
  using Routed::Routed;

  void attention() {
    const workload::Tokens tokens(group_, run_.tokens, 1);
    const Mapping x = buffer(run_.reply_bytes);
    const Mapping y = buffer(run_.reply_bytes);
    std::ranges::copy(tokens.values, x.data());
    std::vector<Peer> peers(group_.ffn_ranks);
    for (Peer& peer : peers) peer.request = buffer(run_.tokens * entry_bytes_), peer.reply = buffer(run_.reply_bytes);
    std::vector<uint64_t> readers(run_.tokens);
    std::vector<MPI_Request> transfers(2 * peers.size());
    run_.measure([&] {
      dirty(x.data(), x.size());
      pack(tokens, reinterpret_cast<const uint16_t*>(x.data()));
      std::ranges::fill(readers, 0);
      for (size_t i = 0; i < tokens.ids.size(); ++i) readers[i / layout_.topk] |= bit(tokens.ids[i] / local_experts_);
      for (int ffn = 0; ffn < group_.ffn_ranks; ++ffn) start(ffn, peers[ffn], readers, &transfers[2 * ffn]);
      MPI_Waitall(static_cast<int>(transfers.size()), transfers.data(), MPI_STATUSES_IGNORE);
      for (int token = 0; token < run_.tokens; ++token) {
        std::ranges::fill(sum_, 0);
        for (const int ffn : SetBits(readers[token])) add(row_of(peers[ffn].reply, peers[ffn].combined++), 1);
        round_into(row_of(y, token));
      }
      touch(y.data(), y.size());
    });
    // The bytes of its messages, and what they would be with a copy for each expert.
    const uint64_t both_ways = entry_bytes_ + layout_.plain_row_bytes();
    const uint64_t copies =
        std::transform_reduce(peers.begin(), peers.end(), 0, std::plus(), std::mem_fn(&Peer::combined));
    fmt::print("{} {}\n", copies * both_ways, tokens.ids.size() * (layout_.row_stride() + layout_.plain_row_bytes()));
  }

  void ffn(int rank) {
    const Mapping outputs = expert_outputs(group_);
    const Mapping entries = buffer(run_.tokens * entry_bytes_);
    const Mapping values = buffer(capacity(group_, 0) * layout_.value_bytes());
    const Mapping scales = buffer(capacity(group_, 0) * layout_.scale_bytes());
    std::vector<int64_t> next(local_experts_);
    const auto each_pick = [&](int token, const auto& visit) {
      for (const Route& route :
           std::span(reinterpret_cast<Route*>(entries.data() + token * entry_bytes_), layout_.topk)) {
        if (route.local_expert / local_experts_ == rank) visit(route, next[route.local_expert % local_experts_]);
      }
    };
    run_.repeat([&] {
      MPI_Status status;
      int bytes = 0;
      MPI_Recv(entries.data(), static_cast<int>(entries.size()), MPI_BYTE, 0, 0, MPI_COMM_WORLD, &status);
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      const auto tokens = static_cast<int>(bytes / entry_bytes_);
      std::ranges::fill(next, 0);
      for (int token = 0; token < tokens; ++token) each_pick(token, [](const Route&, int64_t& count) { ++count; });
      std::exclusive_scan(next.begin(), next.end(), next.begin(), int64_t{0});
      auto row = rows_.begin();
      for (int token = 0; token < tokens; ++token) {
        const std::byte* source = entries.data() + token * entry_bytes_ + layout_.rows_offset(1);
        each_pick(token, [&](const Route&, int64_t& place) {
          std::memcpy(values.data() + place * layout_.value_bytes(), source, layout_.value_bytes());
          std::memcpy(scales.data() + place * layout_.scale_bytes(), source + layout_.scales_offset(),
                      layout_.scale_bytes());
          *row++ = place++;
        });
      }
      row = rows_.begin();
      for (int token = 0; token < tokens; ++token) {
        std::ranges::fill(sum_, 0);
        each_pick(token, [&](const Route& route, int64_t&) { add(row_of(outputs, *row++), route.weight); });
        round_into(row_of(replies_, token));
      }
      MPI_Send(replies_.data(), static_cast<int>(layout_.reply_bytes(tokens)), MPI_BYTE, 0, 0, MPI_COMM_WORLD);
    });
  }

 private:
  struct Peer {
    Mapping request;
    Mapping reply;
    int combined = 0;
  };

  void start(int ffn, Peer& peer, std::span<const uint64_t> readers, MPI_Request* transfers) const {
    std::byte* end = peer.request.data();
    for (int token = 0; token < run_.tokens; ++token) {
      if ((readers[token] & bit(ffn)) == 0) continue;
      std::memcpy(end, routes() + token * layout_.topk, layout_.topk * sizeof(Route));
      std::memcpy(end + layout_.rows_offset(1), request_row(token), layout_.row_stride());
      end += entry_bytes_;
    }
    peer.combined = 0;
    MPI_Irecv(peer.reply.data(), static_cast<int>(peer.reply.size()), MPI_BYTE, 1 + ffn, 0, MPI_COMM_WORLD, transfers);
    MPI_Isend(peer.request.data(), static_cast<int>(end - peer.request.data()), MPI_BYTE, 1 + ffn, 0, MPI_COMM_WORLD,
              transfers + 1);
  }

  const uint64_t entry_bytes_ = layout_.request_bytes(1);  // A token's routes and its row.
  const int local_experts_ = workload::kExperts / group_.ffn_ranks;
};

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  using afdlink::bench::FanOut;
  using afdlink::bench::Routed;
  MPI_Init(&argc, &argv);
  int side = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &side);
  const afdlink::bench::Run run(argc, argv);
  take_place(run, std::min(side, 1));
  if (run.fan_out()) {
    side == 0 ? FanOut(run, 0).attention() : FanOut(run, 1).ffn(side - 1);
  } else if (run.name != "routed") {
    afdlink::bench::dense(run, side);
  } else if (side == 0) {
    Routed(run, side).attention();
  } else {
    Routed(run, side).ffn();
  }
  MPI_Finalize();
}
