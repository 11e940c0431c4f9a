// The C ABI of an attention rank.
#include "bridge.h"

using namespace afdlink;     // NOLINT(google-build-using-namespace)
using namespace afdlink::c;  // NOLINT(google-build-using-namespace)

namespace {

// Calls `call(attention, stage)`, and for a GPU rank `call(attention, stage, stream)`.
afdlink_status with_stage(afdlink_rank* rank, void* stream, int32_t index, const auto& call) {
  return guarded([&] {
    auto& role = given(rank, "rank").role;
    check_range("stage", index, 0, kMaxStages - 1);
    if (auto* on_cpu = std::get_if<Attention>(&role)) return call(*on_cpu, rank->stages[index]);
    if (auto* on_gpu = std::get_if<gpu::Attention>(&role)) return call(*on_gpu, rank->stages[index], stream);
    throw InvalidArgument("this call is for an attention rank");
  });
}

void remember(c::Stage& stage, const Handle& handle) {
  stage.handle = handle;
  stage.incarnation.store(handle.incarnation, std::memory_order_relaxed);
  stage.sequence.store(handle.sequence, std::memory_order_release);
}

const Handle& request_of(const c::Stage& stage, int32_t index) {
  if (stage.handle.sequence == 0) throw InvalidArgument("stage {} has no open request", index);
  return stage.handle;
}

}  // namespace

afdlink_status afdlink_dispatch(afdlink_rank* rank, void* stream, int32_t stage, int32_t layer, const afdlink_tensor* x,
                                const afdlink_tensor* ids, const afdlink_tensor* weights,
                                const afdlink_tensor* scales) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    const DispatchOptions options{stage, layer,
                                  scales != nullptr ? std::optional<Tensor>(tensor(*scales)) : std::nullopt};
    remember(own, attention.dispatch(on..., tensor(given(x, "x")), tensor(given(ids, "ids")),
                                     tensor(given(weights, "weights")), options));
  });
}

afdlink_status afdlink_combine(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_tensor* out,
                               double timeout) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    attention.combine(on..., request_of(own, stage), tensor(given(out, "out")), limit(timeout));
  });
}

afdlink_status afdlink_send(afdlink_rank* rank, void* stream, int32_t stage, int32_t layer,
                            const afdlink_tensor* tensors, int32_t count, const int32_t* to, int32_t to_count) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    remember(own, attention.send(on..., own.inputs.convert(tensors, count),
                                 {stage, layer, ranks(to, to_count, "ranks in `to`")}));
  });
}

afdlink_status afdlink_wait(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_message* out, int32_t count,
                            double timeout) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    const auto outputs = own.outputs.convert(out, count);
    if constexpr (sizeof...(on) == 0) {
      attention.wait(
          request_of(own, stage), [&](Attention::Replies replies) { copy_messages(replies, outputs); }, limit(timeout));
    } else {
      attention.wait(on..., request_of(own, stage), outputs, limit(timeout));
    }
  });
}

afdlink_status afdlink_wait_borrowed(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_message** replies,
                                     int32_t* count, double timeout) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    given(replies, "replies");
    given(count, "count");
    Attention::Replies ours;
    if constexpr (sizeof...(on) == 0) {
      ours = attention.wait(request_of(own, stage), limit(timeout));
    } else {
      ours = attention.peek(on..., request_of(own, stage), limit(timeout));
    }
    describe(ours, own.replies);
    *replies = own.replies.data();
    *count = static_cast<int32_t>(ours.size());
  });
}

afdlink_status afdlink_reserve_request(afdlink_rank* rank, int32_t stage, afdlink_tensor* tensors, int32_t count) {
  return with_stage(rank, nullptr, stage, [&](auto& attention, c::Stage& own, auto... /*on*/) {
    for (const MutableTensor& place : attention.reserve(own.inputs.convert(tensors, count), stage))
      (tensors++)->data = place.data;
  });
}

afdlink_status afdlink_cancel(afdlink_rank* rank, void* stream, int32_t stage) {
  return with_stage(rank, stream, stage, [&](auto& attention, c::Stage& own, auto... on) {
    const uint64_t sequence = own.sequence.load(std::memory_order_acquire);
    if (sequence != 0)
      attention.cancel(on..., {.stage = stage, .sequence = sequence, .incarnation = own.incarnation.load()});
  });
}

afdlink_status afdlink_get_timings(afdlink_rank* rank, int32_t stage, afdlink_timings* timings) {
  return with_stage(rank, nullptr, stage, [&](auto& attention, c::Stage& own, auto... /*on*/) {
    const auto [pack, pairs, combine, total] = attention.timings(request_of(own, stage));
    given(timings, "timings") = {pack.count(), combine.count(), total.count()};
    for (const auto& [ffn, wire, queue, compute] : pairs) {
      timings->ranks |= uint64_t{1} << ffn;
      timings->wire[ffn] = wire.count();
      timings->queue[ffn] = queue.count();
      timings->compute[ffn] = compute.count();
    }
  });
}
