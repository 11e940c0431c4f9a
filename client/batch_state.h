// The memory behind a Batch. It is reused, so that receiving allocates nothing once a thread has warmed up.
#pragma once

#include <vector>

#include "afdlink/client/ffn.h"
#include "afdlink/client/rank.h"
#include "afdlink/kernels/cpu/plan.h"
#include "afdlink/proto/dense.h"

namespace afdlink {

// An open request that nobody has taken.
struct Candidate {
  OpenRequest request;
  Kind kind;
  uint64_t ticket;
  Nanos posted;
  Nanos due;  // When it stops waiting for the other senders of a lockstep batch.
};

// A sender that is live. While its count of publications stays at `quiet_at`, it has no request to be taken.
struct Watched {
  // The count costs a second cache miss when a request does come, so a sender that has just had one is not quiet yet.
  static constexpr int kScansUntilQuiet = 256;

  int sender;
  const std::atomic<uint64_t>* publications;
  int busy_for = 0;
  std::optional<uint64_t> quiet_at;
};

// A request in a batch.
struct Taken {
  Header header;
  int stage = 0;
  Nanos queued{};
  std::optional<Nanos> computed;  // When this rank's own rows were, if they wait to be summed.
  uint64_t rows = 0;              // That it adds to a routed batch.
  std::array<Tensor, kMaxTensors> tensors;

  bool holds_reply_block = false;
  std::array<MutableTensor, kMaxTensors> reserved;
  Mapping discard;  // What `reserve` hands out if the sender has moved on.
};

struct BatchState {
  explicit BatchState(const Rank& rank);
  // Sets `tensors` from the requests that were taken.
  void list_tensors();

  ViewCache view;
  ViewCache fellows;  // It may be newer.
  std::vector<Watched> watched;
  uint64_t put_backs = 0;  // The inbox's count, when `watched` was listed.
  std::vector<Candidate> candidates;
  std::vector<uint8_t> wanted;   // By sender: this receive may serve it.
  std::vector<uint8_t> missing;  // By sender: the batch still lacks it.

  Kind kind = Kind::kNone;
  int layer = 0;
  Nanos taken_at{};
  bool answered = true;
  bool planned = false;  // The caller has its plan.
  std::vector<OpenRequest> requests;
  std::vector<Taken> by_sender;

  kernels::PlanStorage routes;
  std::vector<uint64_t> row_writers;  // Of a sum.
  std::optional<RowShapes> shapes;
  RowTensors gathered;
  Mapping sources;
  std::array<Mapping, RowTensors::kFields.size()> own_tensors;

  std::vector<RankTensors> tensors;
};

}  // namespace afdlink
