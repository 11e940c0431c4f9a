// What a GPU FFN rank and its batches hold on the host.
#pragma once

#include <deque>

#include "afdlink/client/gpu/context.h"
#include "afdlink/client/gpu/ffn.h"
#include "afdlink/client/inbox.h"

namespace afdlink::gpu {

inline constexpr int kFewestAccepted = 4;

// The memory behind one batch at a time.
struct Desk {
  Desk(Context& context, const Rank& rank, int index, SenderState* senders, const SumShare& share)
      : pickups(context.device(), rank.peers()) {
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
    const uint64_t summed_tokens = uint64_t{share.senders} * tokens;
    device.fellows = context.allocate<Workspace>(std::min(share.senders, 1U));
    device.sums = context.allocate<SumState>(share.senders);
    device.row_writers = context.allocate<uint64_t>(summed_tokens);
    device.summand_rows = context.allocate<uint32_t>(summed_tokens * (share.ffn_ranks + 1));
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

class Ffn::Impl {
 public:
  Impl(const Group& group, int index, const DeviceOptions& device, const FfnOptions& options)
      : context(resolved(group), Role::kFfn, device, options),
        inbox(group, index, options, &context.accelerator()),
        rank(inbox.rank()),
        memory(context.describe(rank)),
        discard(context.allocate<std::byte>(dense_block_bytes(rank.group().reply_bytes.value_or(0)))),
        expert_tokens(context.allocate<uint64_t>(rank.local_experts())) {
    auto* senders = context.allocate<SenderState>(static_cast<uint64_t>(rank.peers()) * group.stages);
    for (int desk = 0; desk < group.stages + std::max(group.stages, kFewestAccepted); ++desk) {
      desks.emplace_back(context, rank, desk, senders, memory.share);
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
  uint64_t* const expert_tokens;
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
  using Storage = std::array<std::max_align_t, 20>;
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

  // Without `y`, the replies are written already.
  void answer_rows(Stream stream, const std::byte* y) {
    Device& device = impl->context.device();
    device.launch(stream, Reduce{impl->memory, plan, y});
    if (impl->memory.share.senders != 0) {
      device.launch(stream, AwaitFellows{impl->memory, plan, impl->inbox.summer().patience().count()});
      device.launch(stream, Sum{impl->memory, plan});
    }
    finish();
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
      device.launch(stream, Plan{impl->memory, plan, index, impl->expert_tokens,
                                 impl->context.outbox().on_device(impl->rank.control().log())});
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

}  // namespace afdlink::gpu
