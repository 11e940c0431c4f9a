#include "afdlink/client/gpu/ffn.h"

#include <algorithm>

#include "afdlink/client/arguments.h"
#include "afdlink/client/gpu/ffn_state.h"

namespace afdlink::gpu {

Batch::Batch(std::unique_ptr<State> state) : state_(std::move(state)) {}
Batch::Batch(Batch&&) noexcept = default;
Batch& Batch::operator=(Batch&&) noexcept = default;
Batch::~Batch() = default;
bool Batch::routed() const { return state_->routed; }
const RowShapes& Batch::shapes() const { return state_->shapes.value(); }
int Batch::layer() const { return state_->known().layer; }
std::span<const OpenRequest> Batch::requests() const { return state_->known().requests; }
std::span<const RankTensors> Batch::tensors() const { return state_->known().tensors; }

Ffn::Ffn(const Group& group, int rank, const DeviceOptions& device, const FfnOptions& options)
    : impl_(std::make_shared<Impl>(group, rank, device, options)) {}

Ffn& Ffn::operator=(Ffn other) noexcept {
  impl_.swap(other.impl_);
  return *this;
}

Ffn::~Ffn() {
  if (impl_) close();  // Batches may keep the memory for longer, but not the rank.
}

// ---- Batches that the GPU forms

RowShapes Ffn::shapes(const Lockstep& options) const {
  const int tokens = options.max_tokens.value_or(group().max_tokens);
  check_range("max_tokens", tokens, 1, group().max_tokens);
  const size_t senders =
      std::min<size_t>(options.senders ? options.senders->size() : SIZE_MAX, group().attention_ranks);
  return impl_->shapes_for(arrangement_of(options.layout, options.align, options.column_major_scales), senders * tokens,
                           tokens);
}

Batch Ffn::receive(Stream stream, const Lockstep& options, const Destination& destination) {
  check();
  const Rank& rank = impl_->rank;
  rank.check_stage(options.stage);
  std::array<uint8_t, kMaxPeers> wanted{};
  mark_senders(options.senders, std::span(wanted).first(rank.peers()));
  Desk& desk = impl_->desks[options.stage];
  Batch batch(std::make_unique<Batch::State>(impl_, desk, 0));
  Batch::State& state = *batch.state_;
  state.routed = destination.rows.has_value();
  if (state.routed && !group().moe)
    throw InvalidArgument("group '{}' has no moe, so its batches are dense", group().name);
  state.shapes = shapes(options);
  state.plan.plan.max_tokens = options.max_tokens.value_or(group().max_tokens);
  const Unpacking unpacking(rank, destination.tensors);
  const auto fill = state.prepare(destination, unpacking);

  Select select{.rank = impl_->memory,
                .batch = state.plan,
                .index = impl_->index_in(destination.index),
                .timeout_ns = rank.resolve(options.timeout).count(),
                .catch_up_ns = kCatchUp.count(),
                .stage = options.stage,
                .layer = options.layer.value_or(0),
                .any_layer = !options.layer,
                .named_senders = options.senders.has_value(),
                .kind = state.routed ? Kind::kRouted : Kind::kDense,
                .most_tokens = impl_->most_tokens()};
  unpacking.expect(select.shapes);
  desk.requests.clear();
  for (int sender = 0; sender < rank.peers(); ++sender) {
    if (wanted[sender] != 0) select.wanted.add(sender);
    if (wanted[sender] != 0 && select.shapes[sender] != 0) desk.requests.push_back({sender, options.stage});
  }
  state.requests = desk.requests;
  state.generation = ++desk.generation;
  state.read = true;
  impl_->selects.store(true);
  impl_->context.device().launch(stream, select);
  fill(stream);
  return batch;
}

// ---- Batches that the host forms

Batch Ffn::accept(Stream stream, const ReceiveOptions& options) {
  impl_->context.check_not_capturing(stream, "a batch of unknown contents", "pass stage, and out if it is dense");
  const Arrangement arrangement = arrangement_of(options.layout, options.align, options.column_major_scales);
  const int32_t most = group().max_tokens;
  impl_->shapes_for(arrangement, static_cast<uint64_t>(most) * group().attention_ranks,
                    most);  // Refuses before anything is taken.
  if (impl_->selects.load()) impl_->context.drain(impl_->rank, stream);
  check();
  Desk& desk = impl_->claim_desk();
  Batch batch(std::make_unique<Batch::State>(impl_, desk, desk.generation.load()));
  Batch::State& state = *batch.state_;
  state.accepted = true;
  impl_->rank.wait_for_gpu(
      [&] { return shared(impl_->context.board().adopted[state.plan.workspace]).load() == desk.adoptions; });

  state.formed = impl_->inbox.lease();
  BatchState& formed = *state.formed;
  impl_->inbox.form(formed, options);
  formed.list_tensors();
  state.routed = formed.kind == Kind::kRouted;
  state.requests = formed.requests;
  int32_t& max_tokens = state.plan.plan.max_tokens = arrangement.layout == Layout::kMasked ? most : 1;
  uint64_t tokens = 0;
  std::fill_n(desk.pickups.host(), impl_->rank.peers(), Pickup{});
  for (const auto& [sender, stage, layer] : formed.requests) {
    const Header& header = formed.by_sender[sender].header;
    desk.pickups.host()[sender] = pickup_of(header, formed.view->peers[sender].blocks->payload(stage), stage,
                                            formed.by_sender[sender].queued.count());
    if (state.routed) max_tokens = std::max(max_tokens, static_cast<int32_t>(header.count));
    tokens += header.count;
  }
  state.shapes = impl_->shapes_for(arrangement, state.routed ? tokens : 0, max_tokens);
  return batch;
}

void Ffn::read(Stream stream, Batch& batch, const Destination& destination) {
  Batch::State& state = unanswered(batch, false);
  impl_->context.check_not_capturing(stream, "a batch of unknown contents", "pass stage, and out if it is dense");
  const Unpacking unpacking(impl_->rank, destination.tensors);
  const auto fill = state.prepare(destination, unpacking);
  for (const auto& [sender, tensors] : batch.tensors()) {
    const auto outputs = std::ranges::find(destination.tensors, sender, &RankOutputs::rank);
    if (outputs == destination.tensors.end() || outputs->tensors.size() != tensors.size()) {
      throw InvalidArgument("out needs {} tensors for rank {}", tensors.size(), sender);
    }
    for (size_t i = 0; i < tensors.size(); ++i)
      expect_tensor("a tensor in out", outputs->tensors[i], tensors[i].dtype, tensors[i].shape);
  }

  state.read = true;
  Desk& desk = state.desk;
  for (const OpenRequest& request : state.requests) {
    // If a newer request has been taken since, this one must not take its place on the device.
    if (impl_->inbox.hold_reply_block(*state.formed, request.sender) == nullptr)
      desk.pickups.host()[request.sender] = {};
  }
  desk.view = state.formed->view;
  impl_->context.device().launch(
      stream, Adopt{impl_->memory, state.plan, impl_->index_in(destination.index), batch.layer(), desk.pickups.device(),
                    desk.view->version, desk.adoptions + 1});
  ++desk.adoptions;
  fill(stream);
  if (!state.planned) impl_->inbox.release_all(*state.formed);
}

void Ffn::put_back(Batch& batch) {
  Batch::State& state = *batch.state_;
  if (state.impl != impl_ || state.read || state.answered)
    throw InvalidArgument("only a batch that is unread can be put back");
  impl_->inbox.put_back(*state.formed);
  state.finish();
}

// ---- Replying

Batch::State& Ffn::unanswered(Batch& batch, bool read) {
  check();
  Batch::State& state = *batch.state_;
  if (state.impl != impl_) throw InvalidArgument("the batch belongs to another rank");
  if (state.answered) throw InvalidArgument("the batch has been answered already");
  if (state.generation != state.desk.generation.load())
    throw InvalidArgument("the batch's stage has received another since");
  if (state.read != read) throw InvalidArgument("the batch has {} read", read ? "yet to be" : "already been");
  return state;
}

void Ffn::respond(Stream stream, Batch& batch, const Tensor& y) {
  Batch::State& state = unanswered(batch, true);
  if (!state.routed) throw InvalidArgument("a dense batch is answered with tensors for each sender");
  expect_tensor("y", y, dtype_of(group().dtype), state.shapes->outputs());
  state.answer_rows(stream, static_cast<const std::byte*>(y.data));
}

const afdlink_plan& Ffn::plan(Batch& batch) {
  const Batch::State& state = unanswered(batch, true);
  if (!state.planned) throw InvalidArgument("only a routed batch that was received for its plan has one");
  return state.plan.plan;
}

void Ffn::commit(Stream stream, Batch& batch) {
  plan(batch);
  batch.state_->answer_rows(stream, nullptr);
}

void Ffn::respond(Stream stream, Batch& batch, std::span<const RankTensors> replies) {
  Batch::State& state = unanswered(batch, true);
  if (state.routed) throw InvalidArgument("a routed batch is answered with one tensor");
  check_replies(impl_->rank, state.requests, replies);
  for (const auto& [sender, tensors] : replies) {
    std::byte* block = reply_block_of(impl_->rank, state.requests, sender);
    auto launch = copy_into_block<PostReplies>(impl_->memory, state.plan.state, tensors,
                                               plan_reply(impl_->rank, tensors, block), block);
    launch.then.batch = state.plan;
    launch.then.sender = sender;
    impl_->context.device().launch(stream, launch);
  }
  state.finish();
}

void Ffn::fail(Stream stream, Batch& batch, std::string_view reason) {
  Batch::State& state = unanswered(batch, true);
  impl_->context.device().launch(stream, Copy<PostReplies>{.rank = impl_->memory,
                                                           .workspace = state.plan.state,
                                                           .then = {state.plan, 0, failure_header(reason)}});
  state.finish();
}

std::span<const MutableTensor> Ffn::reserve(Batch& batch, int sender, std::span<const Tensor> like) {
  Batch::State& state = unanswered(batch, true);
  if (state.routed) throw InvalidArgument("a routed batch is answered with one tensor");
  std::byte* block = reply_block_of(impl_->rank, state.requests, sender);
  if (state.formed && impl_->inbox.hold_reply_block(*state.formed, sender) == nullptr) block = impl_->discard;
  auto& reserved = state.desk.reserved[sender];
  plan_reply(impl_->rank, like, block).locate(reserved);
  return std::span(reserved).first(like.size());
}

void Ffn::check() {
  impl_->raise_fault();
  impl_->rank.check();
}

int64_t Ffn::index_size() const {
  return static_cast<int64_t>(BatchIndex{nullptr, static_cast<uint32_t>(impl_->rank.local_experts()),
                                         static_cast<uint32_t>(impl_->rank.peers())}
                                  .size());
}

std::vector<OpenRequest> Ffn::pending() const { return impl_->inbox.pending(); }
const Group& Ffn::group() const { return impl_->rank.group(); }
void Ffn::wait_ready(TimeLimit timeout) { impl_->rank.wait_ready(timeout); }
void Ffn::close() { impl_->rank.close(); }

}  // namespace afdlink::gpu
