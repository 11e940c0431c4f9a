// The memory behind a Batch. It is reused, so that receiving allocates nothing once a thread has warmed up.
#pragma once

#include <vector>

#include "afdlink/client/ffn.h"
#include "afdlink/client/rank.h"
#include "afdlink/kernels/cpu/routed.h"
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

// A request in a batch.
struct Taken {
  explicit Taken(kernels::Selection empty) : selection(std::move(empty)) {}

  Header header;
  int stage = 0;
  kernels::Selection selection;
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
  std::vector<Candidate> candidates;
  std::vector<uint8_t> wanted;   // By sender: this receive may serve it.
  std::vector<uint8_t> missing;  // By sender: the batch still lacks it.

  Kind kind = Kind::kNone;
  int layer = 0;
  bool answered = true;
  std::vector<OpenRequest> requests;
  std::vector<Taken> by_sender;

  std::vector<kernels::Selection*> selections;
  std::vector<int64_t> offsets;
  std::vector<int64_t> counts;
  kernels::Rows rows;
  Mapping own_tokens;
  Mapping own_scales;
  void* tokens = nullptr;  // Where the rows were gathered.
  void* scales = nullptr;

  std::vector<RankTensors> tensors;
};

}  // namespace afdlink
