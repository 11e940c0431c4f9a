#include "afdlink/client/gpu/ffn.h"

#include <algorithm>

#include "afdlink/client/arguments.h"
#include "afdlink/client/gpu/context.h"
#include "afdlink/client/inbox.h"

namespace afdlink::gpu {
namespace {

constexpr int kFewestAccepted = 4;

// The memory behind one batch at a time.
struct Desk {
  Desk(Context& context, const Rank& rank, int index, SenderState* senders) : pickups(context.device(), rank.peers()) {
    const auto experts = static_cast<int32_t>(rank.local_experts());
    const int32_t tokens = rank.group().moe ? rank.group().max_tokens : 0;
    const uint64_t picks = rank.routed().topk * tokens * rank.peers();
    device = {.workspace = index, .state = context.allocate<BatchMemory>(1), .senders = senders};
    device.plan = {.format = rank.routed().row_format(),
                   .senders = rank.peers(),
                   .max_tokens = tokens,
                   .topk = static_cast<int32_t>(rank.routed().topk),
                   .experts = experts,
                   .blocks = context.allocate<afdlink_blocks>(rank.peers()),
                   .local_ids = context.allocate<int32_t>(picks),
                   .weights = context.allocate<float>(picks),
                   .token_offsets = context.allocate<int32_t>(picks),
                   .reply_rows = context.allocate<int32_t>(static_cast<uint64_t>(tokens) * rank.peers()),
                   .offsets = context.allocate<int64_t>(experts),
                   .counts = context.allocate<int64_t>(experts)};
    const uint64_t columns = uint64_t{device.tiles_per_sender()} * rank.peers() * (experts + 1);
    device.masks = context.allocate<uint32_t>(columns);
    device.bases = context.allocate<uint32_t>(columns);
    requests.reserve(rank.peers());
    reserved.resize(rank.peers());
  }

  BatchPlan device;
  Pinned<Pickup> pickups;
  ViewCache view;  // That the pickups point into.
  uint64_t adoptions = 0;
  std::atomic<uint64_t> generation = 0;  // Of its batch. For a desk of `accept`, it is even while there is none.
  std::vector<OpenRequest> requests;     // Of a lockstep batch, those that it may have.
  std::vector<std::array<MutableTensor, kMaxTensors>> reserved;
};

}  // namespace

class Ffn::Impl {
 public:
  Impl(const Group& group, int index, const DeviceOptions& device, const FfnOptions& options)
      : context(resolved(group), Role::kFfn, device, options),
        inbox(group, index, options, &context.accelerator()),
        rank(inbox.rank()),
        memory(context.describe(rank)),
        discard(context.allocate<std::byte>(dense_block_bytes(rank.group().reply_bytes.value_or(0)))) {
    auto* senders = context.allocate<SenderState>(static_cast<uint64_t>(rank.peers()) * group.stages);
    for (int desk = 0; desk < group.stages + std::max(group.stages, kFewestAccepted); ++desk) {
      desks.emplace_back(context, rank, desk, senders);
    }
  }

  // Kernels may still be using the desks' pinned memory.
  ~Impl() {
    rank.close();
    context.device().synchronise();
  }

  uint64_t most_tokens() const {
    const uint64_t rows_per_token = Arrangement().capacity(1, rank.routed().topk, rank.local_experts());
    return inbox.max_batch_rows() / std::max<uint64_t>(rows_per_token, 1);
  }

  // For `tokens` tokens in all, and at most `max_tokens` from one sender.
  RowShapes shapes_for(const Arrangement& arrangement, uint64_t tokens, uint64_t max_tokens) const {
    tokens = arrangement.layout == Layout::kMasked ? max_tokens * rank.peers() : std::min(tokens, most_tokens());
    return {rank.routed(), rank.local_experts(), arrangement,
            arrangement.capacity(tokens, rank.routed().topk, rank.local_experts())};
  }

  BatchIndex index_in(const MutableTensor& tensor) const {
    const BatchIndex index{static_cast<int64_t*>(tensor.data), static_cast<uint32_t>(rank.local_experts()),
                           static_cast<uint32_t>(rank.peers())};
    expect_tensor("the batch's index", tensor, kInt64, {static_cast<int64_t>(index.size())});
    return index;
  }

  Desk& claim_desk() {
    const int stages = rank.group().stages;
    const size_t count = desks.size() - stages;
    // In turn, so that the GPU has had the longest to finish with it.
    for (size_t tries = 0; tries < count; ++tries) {
      Desk& desk = desks[stages + next_desk_++ % count];
      uint64_t idle = desk.generation.load() & ~uint64_t{1};
      if (desk.generation.compare_exchange_strong(idle, idle + 1)) return desk;
    }
    throw InvalidArgument("{} batches are unanswered, which is the most that a GPU rank holds", count);
  }

  void raise_fault() {
    const std::optional<Fault> fault = context.take_fault();
    if (!fault) return;
    raise_common(rank, *fault);
    ViewCache view;
    rank.refresh(view);
    const auto named = [&](int sender) { return fault->peers.has(sender); };
    if (fault->code == Fault::Code::kTimeout) throw_no_request(rank, *view, Nanos(fault->value), fault->stage, named);
    if (fault->code == Fault::Code::kLost) throw_senders_lost(*view, named);
    const Header& request = fault->header;
    throw InvalidArgument(
        "the batch on stage {} has no suitable place for the request of {}, which is {}; it is still open",
        fault->stage, view->describe_all(Role::kAttention, named),
        request.kind == Kind::kRouted ? fmt::format("routed, with {} tokens", request.count)
                                      : "dense, with " + describe_tensors(request));
  }

  Context context;
  Inbox inbox;
  Rank& rank;
  const RankMemory memory;
  std::byte* const discard;  // What `reserve` hands out if the sender has moved on.
  std::deque<Desk> desks;
  std::atomic<bool> selects = false;  // The GPU may be taking requests too.

 private:
  std::atomic<size_t> next_desk_ = 0;
};

struct Batch::State {
  State(std::shared_ptr<Ffn::Impl> owner, Desk& own_desk, uint64_t own_generation)
      : impl(std::move(owner)), desk(own_desk), generation(own_generation), plan(desk.device) {}
  ~State() { finish(); }

  // Reused, so that receiving allocates nothing once it has warmed up.
  using Storage = std::array<std::max_align_t, 16>;
  static Pool<Storage>& idle() {
    static auto* const pool = new Pool<Storage>;  // Never destroyed: a batch may outlive this library's statics.
    return *pool;
  }
  static void* operator new(size_t /*bytes*/) {
    static_assert(sizeof(State) <= sizeof(Storage));
    std::unique_ptr<Storage> storage = idle().take();
    return storage ? storage.release() : new Storage;
  }
  static void operator delete(void* storage) { idle().put(std::unique_ptr<Storage>(static_cast<Storage*>(storage))); }

  void finish() {
    if (!std::exchange(answered, true) && accepted) desk.generation.fetch_add(1);
    if (formed) impl->inbox.release_all(*formed);
  }

  const BatchState& known() const {
    if (!formed) throw InvalidArgument("only the GPU knows what a batch from receive holds; read its index");
    return *formed;
  }

  // Checks the destination, and returns a function that launches what fills it.
  auto prepare(const Destination& destination, const Unpacking& unpacking) {
    if (routed != destination.rows.has_value())
      throw InvalidArgument("out does not suit a {} batch", routed ? "routed" : "dense");
    const RowTargets targets = shapes->check(destination.rows.value_or(RowTensors()));
    plan.arrangement = shapes->arrangement();
    plan.plan.rows = shapes->rows();
    planned = routed && destination.sources;
    if (planned) expect_tensor("sources", *destination.sources, kInt32, {shapes->rows(), 2});
    plan.plan.sources = planned ? static_cast<afdlink_source*>(destination.sources->data) : nullptr;
    return [&, targets, index = impl->index_in(destination.index)](Stream stream) {
      Device& device = impl->context.device();
      if (!routed) {
        return unpacking.launch(
            device, stream,
            Copy<FinishReading>{.rank = impl->memory, .workspace = plan.state, .then = {plan.workspace}});
      }
      device.launch(stream, Plan{impl->memory, plan, index});
      device.launch(stream, Permute{impl->memory, plan, targets, planned});
    };
  }

  const std::shared_ptr<Ffn::Impl> impl;
  Desk& desk;
  uint64_t generation;
  BatchPlan plan;
  bool routed = false;
  bool accepted = false;
  bool read = false;
  bool answered = false;
  bool planned = false;
  std::optional<RowShapes> shapes;
  std::span<const OpenRequest> requests;
  Inbox::Lease formed;
};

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
    desk.pickups.host()[sender] = {header.sequence, header.incarnation,
                                   formed.view->peers[sender].blocks->payload(stage), static_cast<uint32_t>(stage),
                                   header.count};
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
  impl_->context.device().launch(stream, Reduce{impl_->memory, state.plan, static_cast<const std::byte*>(y.data)});
  state.finish();
}

const afdlink_plan& Ffn::plan(Batch& batch) {
  const Batch::State& state = unanswered(batch, true);
  if (!state.planned) throw InvalidArgument("only a routed batch that was received for its plan has one");
  return state.plan.plan;
}

void Ffn::commit(Stream stream, Batch& batch) {
  plan(batch);
  impl_->context.device().launch(stream, Reduce{impl_->memory, batch.state_->plan, nullptr});
  batch.state_->finish();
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
