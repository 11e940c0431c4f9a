#include "afdlink/client/ffn.h"

#include "afdlink/client/arguments.h"
#include "afdlink/client/inbox.h"
#include "afdlink/kernels/cpu/routed.h"

namespace afdlink {
namespace {

// Address space for the largest batch, so that it is mapped once. Pages come as batches grow.
void* room(Mapping& mapping, uint64_t bytes) {
  if (mapping.size() < bytes) mapping = Mapping::anonymous(bytes);
  return mapping.data();
}

// Adds to each local expert's total, by whichever list is the shorter.
void count_tokens(const BatchState& state, std::atomic<uint64_t>* totals) {
  const afdlink_plan& plan = state.routes.plan;
  int64_t picks = 0;
  for (const OpenRequest& request : state.requests) picks += int64_t{plan.blocks[request.sender].tokens} * plan.topk;
  if (picks >= plan.experts) {
    for (int expert = 0; expert < plan.experts; ++expert)
      totals[expert].fetch_add(plan.counts[expert], std::memory_order_relaxed);
    return;
  }
  for (const OpenRequest& request : state.requests) {
    const int32_t* ids = plan.local_ids + afdlink_plan_pick(&plan, request.sender, 0, 0);
    for (const int32_t expert : std::span(ids, static_cast<size_t>(plan.blocks[request.sender].tokens) * plan.topk)) {
      if (expert >= 0) totals[expert].fetch_add(1, std::memory_order_relaxed);
    }
  }
}

// Where this rank's rows for the sender go. Null if it has moved on.
char* begin_rows(Inbox& inbox, BatchState& state, int sender) {
  std::byte* block = inbox.begin_reply(state, sender);
  const Taken& taken = state.by_sender[sender];
  if (block != nullptr && inbox.summer().sums(sender, taken.header))
    block = inbox.summer().own_rows(sender, taken.stage);
  return reinterpret_cast<char*>(block);
}

}  // namespace

Ffn::Ffn(const Group& group, int rank, const FfnOptions& options)
    : inbox_(std::make_shared<Inbox>(group, rank, options)) {}

Ffn& Ffn::operator=(Ffn other) noexcept {
  inbox_.swap(other.inbox_);
  return *this;
}

Ffn::~Ffn() {
  if (inbox_) close();  // Batches may keep the memory for longer, but not the rank.
}

Batch Ffn::receive(const ReceiveOptions& options) {
  const Rank& rank = inbox_->rank();
  const Arrangement arrangement = arrangement_of(options.layout, options.align, options.column_major_scales);
  const auto shapes_for = [&](uint64_t rows) {
    return RowShapes(rank.routed(), rank.local_experts(), arrangement, rows);
  };
  const RowShapes largest = shapes_for(capacity(rank.group(), rank.rank(), options.align, options.layout));
  Batch batch(inbox_, inbox_->idle_state());
  BatchState& state = *batch.state_;
  afdlink_plan& plan = state.routes.plan;
  plan.sources = static_cast<afdlink_source*>(room(state.sources, largest.rows() * sizeof(afdlink_source)));
  if (options.gather && rank.group().moe) {
    const RowTensors like = largest.tensors();
    for (size_t i = 0; const auto& [name, member] : RowTensors::kFields) {
      const MutableTensor tensor = (like.*member).value_or(MutableTensor{});
      room(state.own_tensors[i++], byte_size(tensor.dtype, tensor.shape).value_or(0));
    }
  }

  inbox_->form(state, options);
  state.answered = state.planned = false;
  state.gathered = {};
  state.list_tensors();
  if (batch.routed()) {
    kernels::allocate_rows(plan, arrangement);
    count_tokens(state, rank.control().log());
  }
  state.shapes = shapes_for(batch.routed() ? plan.rows : 0);
  if (batch.routed() && options.gather) {
    RowTensors own = batch.shapes().tensors();
    for (size_t i = 0; const auto& [name, member] : RowTensors::kFields) {
      if (own.*member) (own.*member)->data = state.own_tensors[i].data();
      ++i;
    }
    batch.gather(own);
  }
  return batch;
}

BatchState& Ffn::unanswered(Batch& batch) const {
  check();
  if (batch.inbox_ != inbox_) throw InvalidArgument("the batch belongs to another rank");
  if (batch.state_->answered) throw InvalidArgument("the batch has been answered already");
  return *batch.state_;
}

BatchState& Ffn::unanswered_rows(Batch& batch) const {
  BatchState& state = unanswered(batch);
  if (!batch.routed()) throw InvalidArgument("a dense batch is answered with tensors for each sender");
  return state;
}

void Ffn::respond(Batch& batch, const Tensor& y) {
  BatchState& state = unanswered_rows(batch);
  expect_tensor("y", y, dtype_of(group().dtype), batch.shapes().outputs());
  answer_rows(state, static_cast<const std::byte*>(y.data));
}

const afdlink_plan& Ffn::plan(Batch& batch) {
  BatchState& state = unanswered_rows(batch);
  for (const OpenRequest& request : state.requests) {
    state.routes.plan.blocks[request.sender].reply = begin_rows(*inbox_, state, request.sender);
  }
  state.planned = true;
  return state.routes.plan;
}

void Ffn::commit(Batch& batch) {
  BatchState& state = unanswered_rows(batch);
  if (!state.planned) throw InvalidArgument("commit sends the replies that were written through the batch's plan");
  answer_rows(state, nullptr);
}

// Without `y`, the replies are written already.
void Ffn::answer_rows(BatchState& state, const std::byte* y) {
  const RoutedLayout& layout = inbox_->rank().routed();
  Summer& summer = inbox_->summer();
  state.answered = true;
  // Those that this rank sums come last, so that no other member waits behind them.
  bool sums = false;
  for (const bool own_turn : {false, true}) {
    for (const auto& [sender, stage, layer] : state.requests) {
      Taken& taken = state.by_sender[sender];
      afdlink_blocks& blocks = state.routes.plan.blocks[sender];
      if (summer.sums(sender, taken.header) != own_turn || (state.planned && blocks.reply == nullptr)) continue;
      blocks.reply = begin_rows(*inbox_, state, sender);
      if (blocks.reply == nullptr) continue;
      if (y != nullptr) kernels::reduce(layout, state.routes.plan, state.shapes->arrangement().layout, sender, y);
      if (own_turn) {
        taken.computed = now();
        sums = true;
        continue;
      }
      Header header;
      header.kind = Kind::kRouted;
      header.count = blocks.reply_rows;
      header.payload_bytes = layout.reply_bytes(header.count);
      summer.offer(sender, taken.header, header);
      inbox_->finish_reply(state, sender, header);
      if (header.offered) summer.wake_summer(state, sender);
    }
  }
  if (sums) summer.answer(state);
}

void Ffn::respond(Batch& batch, std::span<const RankTensors> replies) {
  BatchState& state = unanswered(batch);
  const Rank& rank = inbox_->rank();
  if (batch.routed()) throw InvalidArgument("a routed batch is answered with one tensor");
  check_replies(rank, state.requests, replies);

  state.answered = true;
  for (const RankTensors& reply : replies) {
    std::byte* block = inbox_->begin_reply(state, reply.rank);
    if (block == nullptr) continue;
    Header header;
    plan_reply(rank, reply.tensors, block).write(header);
    inbox_->finish_reply(state, reply.rank, header);
  }
}

std::span<const MutableTensor> Ffn::reserve(Batch& batch, int sender, std::span<const Tensor> like) {
  BatchState& state = unanswered(batch);
  if (batch.routed()) throw InvalidArgument("a routed batch is answered with one tensor");
  reply_block_of(inbox_->rank(), state.requests, sender);  // Refuses a stranger.
  Taken& taken = state.by_sender[sender];
  std::byte* block = inbox_->begin_reply(state, sender);
  if (block == nullptr) {
    block = static_cast<std::byte*>(room(taken.discard, dense_block_bytes(group().reply_bytes.value_or(0))));
  }
  plan_reply(inbox_->rank(), like, block).locate(taken.reserved);
  return std::span(taken.reserved).first(like.size());
}

void Ffn::fail(Batch& batch, std::string_view reason) {
  BatchState& state = unanswered(batch);
  state.answered = true;
  for (const OpenRequest& request : state.requests) inbox_->fail(state, request.sender, reason);
}

void Ffn::put_back(Batch& batch) {
  BatchState& state = unanswered(batch);
  state.answered = true;
  inbox_->put_back(state);
}

std::vector<OpenRequest> Ffn::pending() const { return inbox_->pending(); }
const Group& Ffn::group() const { return inbox_->rank().group(); }
void Ffn::wait_ready(TimeLimit timeout) { inbox_->rank().wait_ready(timeout); }
void Ffn::check() const { inbox_->rank().check(); }
void Ffn::close() { inbox_->rank().close(); }

}  // namespace afdlink
