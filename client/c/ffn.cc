// The C ABI of an FFN rank.
#include "bridge.h"

using namespace afdlink;     // NOLINT(google-build-using-namespace)
using namespace afdlink::c;  // NOLINT(google-build-using-namespace)

static_assert(sizeof(afdlink_request) == sizeof(OpenRequest));

namespace {

// In the order of RowTensors::kFields.
constexpr std::array kRowFields{&afdlink_destination::tokens, &afdlink_destination::scales,
                                &afdlink_destination::m_indices, &afdlink_destination::topk_ids,
                                &afdlink_destination::topk_weights};

// Calls `call(ffn)`, and for a GPU rank `call(ffn, stream)`.
afdlink_status with_ffn(afdlink_rank* rank, void* stream, const auto& call) {
  return guarded([&] {
    auto& role = given(rank, "rank").role;
    if (auto* on_cpu = std::get_if<Ffn>(&role)) return call(*on_cpu);
    if (auto* on_gpu = std::get_if<gpu::Ffn>(&role)) return call(*on_gpu, stream);
    throw InvalidArgument("this call is for an FFN rank");
  });
}

// The same, with the batch after the rank.
afdlink_status with_batch(afdlink_rank* rank, void* stream, afdlink_batch* batch, const auto& call) {
  return with_ffn(rank, stream, [&](auto& ffn, auto... on) {
    auto& own = static_cast<OwnBatch&>(given(batch, "batch"));
    if (own.rank != rank) throw InvalidArgument("the batch belongs to another rank");
    call(ffn, std::get<1 + sizeof...(on)>(own.batch), on...);
  });
}

afdlink_receive_options options_of(const afdlink_receive_options* theirs) {
  return versioned<afdlink_receive_options>(theirs, AFDLINK_RECEIVE_OPTIONS_INIT, "options");
}

std::optional<int> unless_default(int32_t value) {
  return value == AFDLINK_DEFAULT ? std::nullopt : std::optional(value);
}

gpu::Lockstep lockstep_of(const afdlink_receive_options& theirs) {
  return {theirs.stage,
          ranks(theirs.senders, theirs.sender_count, "senders"),
          theirs.only_layer != 0 ? std::optional(theirs.layer) : std::nullopt,
          unless_default(theirs.max_tokens),
          layout_of(theirs.layout),
          theirs.align,
          theirs.column_major_scales != 0,
          limit(theirs.timeout)};
}

gpu::Destination destination_of(const afdlink_destination* pointer, OwnBatch& batch) {
  const auto theirs =
      versioned<afdlink_destination>(&given(pointer, "destination"), AFDLINK_DESTINATION_INIT, "destination");
  const auto optional = [](const afdlink_tensor& one) {
    const MutableTensor ours = tensor(one);
    const bool empty = one.dtype.bits != 0 && byte_size(ours.dtype, ours.shape) == 0;
    return ours.data != nullptr || empty ? std::optional(ours) : std::nullopt;
  };
  gpu::Destination ours{.sources = optional(theirs.sources), .index = tensor(theirs.index)};
  if (theirs.messages != nullptr) {
    ours.tensors = batch.outputs.convert(theirs.messages, theirs.message_count);
    return ours;
  }
  RowTensors& rows = ours.rows.emplace();
  for (size_t i = 0; i < kRowFields.size(); ++i) rows.*RowTensors::kFields[i].member = optional(theirs.*kRowFields[i]);
  return ours;
}

std::span<const int> experts_of(const Group& group, int rank) {
  return group.moe ? group.moe->placement[rank] : std::span<const int>();
}

int64_t index_size(const Group& group, int rank) {
  return 2 * std::ssize(experts_of(group, rank)) + group.attention_ranks + 1;
}

void read_on_cpu(const Group& group, int rank, Batch& batch, const gpu::Destination& destination) {
  if (batch.routed() != destination.rows.has_value())
    throw InvalidArgument("out does not suit a {} batch", batch.routed() ? "routed" : "dense");
  const bool indexed = destination.index.data != nullptr;
  if (indexed) expect_tensor("the batch's index", destination.index, kInt64, {index_size(group, rank)});
  destination.rows ? batch.gather(*destination.rows) : copy_messages(batch.tensors(), destination.tensors);
  if (!indexed) return;
  const std::span index(static_cast<int64_t*>(destination.index.data), destination.index.shape[0]);
  const size_t experts = experts_of(group, rank).size();
  std::ranges::fill(index, 0);
  std::ranges::copy(batch.offsets(), index.begin());
  std::ranges::copy(batch.counts(), &index[experts]);
  for (const OpenRequest& request : batch.requests()) index[2 * experts + request.sender] = 1;
  index.back() = batch.layer();
}

std::unique_ptr<OwnBatch> idle_batch(afdlink_rank* rank) {
  std::unique_ptr<OwnBatch> batch = rank->idle_batches.take();
  if (!batch) batch = std::make_unique<OwnBatch>();
  batch->rank = rank;
  return batch;
}

// Returns the batch as it is now held.
template <typename Ours>
Ours& hold(OwnBatch& own, Ours&& batch, const Group& group) {
  const std::span<const int> experts = batch.routed() ? experts_of(group, own.rank->index) : std::span<const int>();
  static_cast<afdlink_batch&>(own) = {.routed = batch.routed(),
                                      .expert_count = static_cast<int32_t>(experts.size()),
                                      .rows = batch.rows(),
                                      .experts = experts.data()};
  return own.batch.emplace<Ours>(std::forward<Ours>(batch));
}

}  // namespace

afdlink_status afdlink_receive(afdlink_rank* rank, void* stream, const afdlink_receive_options* options,
                               afdlink_batch** result) {
  return with_ffn(rank, stream, [&](auto& ffn, auto... on) {
    given(result, "result");
    const afdlink_receive_options theirs = options_of(options);
    if (theirs.only_layer != 0) throw InvalidArgument("layer is for a batch that a GPU forms");
    const ReceiveOptions ours{unless_default(theirs.stage),
                              ranks(theirs.senders, theirs.sender_count, "senders"),
                              layout_of(theirs.layout),
                              theirs.align,
                              theirs.column_major_scales != 0,
                              false,
                              limit(theirs.timeout)};
    std::unique_ptr<OwnBatch> own = idle_batch(rank);
    const auto describe_batch = [&](const auto& batch) {
      own->layer = batch.layer();
      own->request_count = static_cast<int32_t>(batch.requests().size());
      own->requests = reinterpret_cast<const afdlink_request*>(batch.requests().data());
      describe(batch.tensors(), own->own_messages);
      own->messages = batch.routed() ? nullptr : own->own_messages.data();
    };
    if constexpr (sizeof...(on) == 0) {
      const Batch& batch = hold(*own, ffn.receive(ours), ffn.group());
      describe_batch(batch);
      own->offsets = batch.offsets().data();
      own->counts = batch.counts().data();
    } else {
      describe_batch(hold(*own, ffn.accept(on..., ours), ffn.group()));
    }
    *result = own.release();
  });
}

afdlink_status afdlink_receive_into(afdlink_rank* rank, void* stream, const afdlink_receive_options* options,
                                    const afdlink_destination* destination, afdlink_batch** result) {
  return with_ffn(rank, stream, [&](auto& ffn, auto... on) {
    if constexpr (sizeof...(on) == 0) {
      throw InvalidArgument("afdlink_receive_into is for a GPU rank; use afdlink_receive and afdlink_read");
    } else {
      given(result, "result");
      std::unique_ptr<OwnBatch> own = idle_batch(rank);
      hold(*own, ffn.receive(on..., lockstep_of(options_of(options)), destination_of(destination, *own)), ffn.group());
      *result = own.release();
    }
  });
}

afdlink_status afdlink_get_shapes(afdlink_rank* rank, const afdlink_receive_options* options,
                                  const afdlink_batch* batch, afdlink_destination* shapes) {
  return with_ffn(rank, nullptr, [&](auto& ffn, auto... on) {
    const Group& group = ffn.group();
    const auto largest = [&] {
      const gpu::Lockstep ours = lockstep_of(options_of(options));
      if constexpr (sizeof...(on) == 0) {
        return RowShapes(routed_layout(group), experts_of(group, rank->index).size(),
                         arrangement_of(ours.layout, ours.align, ours.column_major_scales),
                         capacity(group, rank->index, ours.align, ours.layout));
      } else {
        return ffn.shapes(ours);
      }
    };
    const auto* own = static_cast<const OwnBatch*>(batch);
    if (own != nullptr && own->rank != rank) throw InvalidArgument("the batch belongs to another rank");
    const RowShapes ours = own != nullptr ? std::get<1 + sizeof...(on)>(own->batch).shapes() : largest();
    const size_t size = versioned<afdlink_destination>(&given(shapes, "shapes"), {}, "shapes").size;
    afdlink_destination theirs{.size = size};
    const RowTensors like = ours.tensors();
    for (size_t i = 0; i < kRowFields.size(); ++i) {
      if (const auto& one = like.*RowTensors::kFields[i].member) describe(*one, theirs.*kRowFields[i]);
    }
    describe({nullptr, kInt64, {index_size(group, rank->index)}}, theirs.index);
    std::memcpy(shapes, &theirs, size);
  });
}

afdlink_status afdlink_read(afdlink_rank* rank, void* stream, afdlink_batch* batch,
                            const afdlink_destination* destination) {
  return with_batch(rank, stream, batch, [&](auto& ffn, auto& own, auto... on) {
    const gpu::Destination ours = destination_of(destination, static_cast<OwnBatch&>(*batch));
    if constexpr (sizeof...(on) == 0) {
      read_on_cpu(ffn.group(), rank->index, own, ours);
    } else {
      ffn.read(on..., own, ours);
    }
  });
}

afdlink_status afdlink_put_back(afdlink_rank* rank, afdlink_batch* batch) {
  return with_batch(rank, nullptr, batch, [](auto& ffn, auto& own, auto... /*on*/) { ffn.put_back(own); });
}

afdlink_status afdlink_respond(afdlink_rank* rank, void* stream, afdlink_batch* batch, const afdlink_tensor* y) {
  return with_batch(rank, stream, batch,
                    [&](auto& ffn, auto& own, auto... on) { ffn.respond(on..., own, Tensor(tensor(given(y, "y")))); });
}

afdlink_status afdlink_respond_dense(afdlink_rank* rank, void* stream, afdlink_batch* batch,
                                     const afdlink_message* replies, int32_t count) {
  return with_batch(rank, stream, batch, [&](auto& ffn, auto& own, auto... on) {
    ffn.respond(on..., own, static_cast<OwnBatch*>(batch)->replies.convert(replies, count));
  });
}

afdlink_status afdlink_reserve_reply(afdlink_rank* rank, afdlink_batch* batch, int32_t sender, afdlink_tensor* tensors,
                                     int32_t count) {
  return with_batch(rank, nullptr, batch, [&](auto& ffn, auto& own, auto... /*on*/) {
    const auto like = static_cast<OwnBatch*>(batch)->replies.convert(tensors, count);
    for (const MutableTensor& place : ffn.reserve(own, sender, like)) (tensors++)->data = place.data;
  });
}

afdlink_status afdlink_fail(afdlink_rank* rank, void* stream, afdlink_batch* batch, const char* reason) {
  return with_batch(rank, stream, batch,
                    [&](auto& ffn, auto& own, auto... on) { ffn.fail(on..., own, &given(reason, "reason")); });
}

afdlink_status afdlink_get_plan(afdlink_rank* rank, afdlink_batch* batch, const afdlink_plan** plan) {
  return with_batch(rank, nullptr, batch, [&](auto& ffn, auto& own, auto... /*on*/) {
    const afdlink_plan*& result = given(plan, "plan");
    result = &ffn.plan(own);
  });
}

afdlink_status afdlink_commit(afdlink_rank* rank, void* stream, afdlink_batch* batch) {
  return with_batch(rank, stream, batch, [](auto& ffn, auto& own, auto... on) { ffn.commit(on..., own); });
}

void afdlink_batch_free(afdlink_batch* batch) {
  if (batch == nullptr) return;
  std::unique_ptr<OwnBatch> own(static_cast<OwnBatch*>(batch));
  own->batch = {};
  Pool<OwnBatch>& idle = own->rank->idle_batches;
  idle.put(std::move(own));
}

afdlink_status afdlink_pending(afdlink_rank* rank, afdlink_request* requests, int32_t room, int32_t* count) {
  return with_ffn(rank, nullptr, [&](auto& ffn, auto... /*on*/) {
    const std::span<afdlink_request> theirs = array(requests, room, INT32_MAX, "requests");
    const std::vector<OpenRequest> open = ffn.pending();
    given(count, "count") = static_cast<int32_t>(open.size());
    for (size_t i = 0; i < std::min(open.size(), theirs.size()); ++i)
      theirs[i] = std::bit_cast<afdlink_request>(open[i]);
  });
}
