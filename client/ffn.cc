#include "afdlink/client/ffn.h"

#include "afdlink/client/arguments.h"
#include "afdlink/client/inbox.h"

namespace afdlink {
namespace {

// Address space for the largest batch, so that it is mapped once. Pages come as batches grow.
void* room(Mapping& mapping, uint64_t bytes) {
  if (mapping.size() < bytes) mapping = Mapping::anonymous(bytes);
  return mapping.data();
}

void list_contents(BatchState& state, int align) {
  state.answered = false;
  state.selections.clear();
  state.list_tensors();
  state.rows.total = 0;
  state.tokens = state.scales = nullptr;
  if (state.kind != Kind::kRouted) return;
  for (const OpenRequest& request : state.requests)
    state.selections.push_back(&state.by_sender[request.sender].selection);
  kernels::assign_rows(state.selections, align, state.rows);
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
  check_range("align", options.align, 1, kMaxAlign);
  Batch batch(inbox_, inbox_->idle_state());
  BatchState& state = *batch.state_;
  const Rank& rank = inbox_->rank();
  const uint64_t most_rows = options.gather ? capacity(rank.group(), rank.rank(), options.align) : 0;
  void* tokens = room(state.own_tokens, most_rows * rank.routed().value_bytes());
  void* scales = room(state.own_scales, most_rows * rank.routed().scale_bytes());

  inbox_->form(state, options);
  list_contents(state, options.align);
  if (batch.routed() && options.gather) {
    state.tokens = tokens;
    state.scales = scales;
    batch.gather(batch.tokens(), batch.scales());
  }
  return batch;
}

BatchState& Ffn::unanswered(Batch& batch) const {
  check();
  if (batch.inbox_ != inbox_) throw InvalidArgument("the batch belongs to another rank");
  if (batch.state_->answered) throw InvalidArgument("the batch has been answered already");
  return *batch.state_;
}

void Ffn::respond(Batch& batch, const Tensor& y) {
  BatchState& state = unanswered(batch);
  if (!batch.routed()) throw InvalidArgument("a dense batch is answered with tensors for each sender");
  const RoutedLayout& layout = inbox_->rank().routed();
  expect_tensor("y", y, dtype_of(layout.dtype), {batch.rows(), group().hidden});

  state.answered = true;
  for (const OpenRequest& request : state.requests) {
    std::byte* block = inbox_->begin_reply(state, request.sender);
    if (block == nullptr) continue;
    const kernels::Selection& selection = state.by_sender[request.sender].selection;
    kernels::reduce(layout, selection, static_cast<const std::byte*>(y.data), block);
    Header header;
    header.kind = Kind::kRouted;
    header.count = selection.tokens().size();
    header.payload_bytes = layout.reply_bytes(header.count);
    inbox_->finish_reply(state, request.sender, header);
  }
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
