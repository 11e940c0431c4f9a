// Between the C ABI's types and the library's.
#pragma once

#include <afdlink/afdlink.h>

#include <cstring>
#include <variant>

#include "afdlink/base/pool.h"
#include "afdlink/client/afdlink.h"
#include "afdlink/proto/dense.h"

namespace afdlink::c {

// Call it in a catch block.
afdlink_status report_exception() noexcept;

afdlink_status guarded(const auto& call) noexcept {
  try {
    call();
    return AFDLINK_OK;
  } catch (...) {
    return report_exception();
  }
}

template <typename T>
T& given(T* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument("{} is null", name);
  return *pointer;
}

template <typename T>
std::span<T> array(T* first, int32_t count, size_t limit, const char* name) {
  if (count < 0 || static_cast<size_t>(count) > limit)
    throw InvalidArgument("the number of {} is {}; the limit is {}", name, count, limit);
  if (count != 0) given(first, name);
  return {first, static_cast<size_t>(count)};
}

// The caller's struct over the defaults. It may be from an older header, and so shorter.
template <typename T>
T versioned(const T* theirs, T defaults, const char* name) {
  if (theirs == nullptr) return defaults;
  if (theirs->size < sizeof theirs->size || theirs->size > sizeof(T)) {
    throw InvalidArgument("{} has a size of {}, and this library's is {}; start from its _INIT", name, theirs->size,
                          sizeof(T));
  }
  std::memcpy(&defaults, theirs, theirs->size);
  return defaults;
}

inline TimeLimit limit(double seconds) { return seconds == AFDLINK_DEFAULT ? TimeLimit() : Seconds(seconds); }

inline std::optional<std::span<const int>> ranks(const int32_t* first, int32_t count, const char* name) {
  return count == AFDLINK_DEFAULT ? std::nullopt : std::optional(array(first, count, kMaxAttentionRanks, name));
}

inline MutableTensor tensor(const afdlink_tensor& theirs) {
  return {theirs.data, std::bit_cast<Dtype>(theirs.dtype),
          Shape(array(theirs.shape, theirs.ndim, Shape::kMaxDims, "dimensions"))};
}

inline void describe(const Tensor& ours, afdlink_tensor& theirs) {
  theirs.data = const_cast<void*>(ours.data);
  theirs.dtype = std::bit_cast<afdlink_dtype>(ours.dtype);
  theirs.ndim = static_cast<int32_t>(ours.shape.size());
  std::ranges::copy(ours.shape.dims(), theirs.shape);
}

inline void describe(std::span<const RankTensors> ours, std::vector<afdlink_message>& theirs) {
  if (theirs.size() < ours.size()) theirs.resize(ours.size());
  for (afdlink_message* message = theirs.data(); const auto& [rank, tensors] : ours) {
    message->rank = rank;
    message->count = static_cast<int32_t>(tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) describe(tensors[i], message->tensors[i]);
    ++message;
  }
}

// Keeps its memory from call to call. `Entry` is RankTensors or RankOutputs.
template <typename Entry>
class Messages {
 public:
  using Element = std::remove_const_t<typename decltype(Entry::tensors)::element_type>;

  std::span<const Element> convert(const afdlink_tensor* theirs, int32_t count, size_t slot = 0) {
    if (tensors_.size() <= slot) tensors_.resize(slot + 1);
    std::ranges::transform(array(theirs, count, kMaxTensors, "tensors"), tensors_[slot].begin(), tensor);
    return std::span(tensors_[slot]).first(count);
  }

  std::span<const Entry> convert(const afdlink_message* theirs, int32_t count) {
    const auto messages = array(theirs, count, kMaxAttentionRanks, "messages");
    if (tensors_.size() < messages.size()) tensors_.resize(messages.size());
    entries_.clear();
    for (const afdlink_message& message : messages)
      entries_.push_back({message.rank, convert(message.tensors, message.count, entries_.size())});
    return entries_;
  }

 private:
  std::vector<std::array<Element, kMaxTensors>> tensors_;
  std::vector<Entry> entries_;
};

Layout layout_of(int32_t layout);

// Copies borrowed messages on the host. It checks all of them first.
void copy_messages(std::span<const RankTensors> from, std::span<const gpu::RankOutputs> to);

struct Stage {
  std::atomic<uint64_t> sequence = 0;  // Of its last request, for another thread's cancel.
  std::atomic<uint64_t> incarnation = 0;
  Handle handle;
  Messages<RankTensors> inputs;
  Messages<gpu::RankOutputs> outputs;
  std::vector<afdlink_message> replies;
};

struct OwnBatch : afdlink_batch {
  afdlink_rank* rank = nullptr;
  std::variant<std::monostate, Batch, gpu::Batch> batch;
  Messages<RankTensors> replies;
  Messages<gpu::RankOutputs> outputs;
  std::vector<afdlink_message> own_messages;
};

}  // namespace afdlink::c

struct afdlink_rank {
  int index;
  std::variant<afdlink::Attention, afdlink::gpu::Attention, afdlink::Ffn, afdlink::gpu::Ffn> role;
  std::array<afdlink::c::Stage, afdlink::kMaxStages> stages{};
  afdlink::Pool<afdlink::c::OwnBatch> idle_batches{};
};
