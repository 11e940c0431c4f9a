#include "afdlink/client/gpu/attention.h"

#include "afdlink/client/arguments.h"
#include "afdlink/client/gpu/context.h"
#include "afdlink/client/request.h"
#include "afdlink/client/stage_log.h"

namespace afdlink::gpu {
namespace {

// The device holds the truth about a stage, since graphs change it unseen. This is what the host's own calls have done.
struct HostStage {
  HostStage(Context& context, Rank& rank, int index)
      : request(rank, index), handle{.stage = index, .incarnation = rank.incarnation()} {
    const uint64_t tokens = rank.group().moe ? rank.group().max_tokens : 0;
    const uint32_t columns = rank.peers() * (rank.has_reduce_groups() ? 2 : 1);
    device = {.index = index,
              .state = context.allocate<RequestState>(1),
              .row_readers = context.allocate<uint64_t>(tokens),
              .reply_rows = context.allocate<uint32_t>(tokens * columns),
              .columns = columns,
              .shared_row_readers = context.outbox().on_device(rank.control().row_readers(index)),
              .choosing = context.outbox().on_device(&rank.dependence(index).choosing),
              .awaited = context.outbox().on_device(&rank.dependence(index).readers),
              .log = context.outbox().on_device(log_of(rank, index))};
  }

  Request request;  // For its Turn, and for waiting on the host.
  Stage device;
  Handle handle;  // Its sequence number is a serial of the host's.
  Kind kind = Kind::kNone;
  bool captured = false;               // A graph has a call of this stage, so the host can no longer judge its state.
  std::atomic<uint64_t> awaiting = 0;  // The serial of a request that no call has waited for.
  std::atomic<uint64_t> peeking = 0;   // The serial of the last request that the host itself has waited for.
  std::array<MutableTensor, kMaxTensors> reserved;
};

}  // namespace

class Attention::Impl {
 public:
  Impl(const Group& group, int index, const DeviceOptions& device, const RankOptions& options)
      : context(resolved(group), Role::kAttention, device, options),
        rank(group, Role::kAttention, index, options, &context.accelerator()),
        memory(context.describe(rank)) {
    const ReplicaTable table(rank.group());
    replicas = {table.view().experts, context.upload(table.starts), context.upload(table.routes)};
    for (int stage = 0; stage < group.stages; ++stage) stages_.emplace_back(context, rank, stage);
  }

  HostStage& stage(int index) {
    rank.check_stage(index);
    return stages_[index];
  }

  void check_free(HostStage& stage) {
    raise_fault();
    rank.check();
    if (stage.awaiting.load() != 0 && !stage.captured) RequestName{stage.handle.stage, stage.handle.layer}.still_open();
  }

  Handle posted(Stream stream, HostStage& stage, Kind kind, int layer, int64_t tokens) const {
    stage.captured = stage.captured || context.device().is_capturing(stream);
    stage.kind = kind;
    stage.handle.layer = layer;
    stage.handle.tokens = tokens;
    stage.awaiting.store(++stage.handle.sequence);
    return stage.handle;
  }

  void check_handle(const Handle& handle) const {
    if (handle.incarnation != rank.incarnation()) throw InvalidArgument("the handle belongs to another rank");
  }

  void check_open(Stream stream, HostStage& stage, const Handle& handle, Kind kind) {
    raise_fault();
    if (rank.refused()) rank.check();
    check_handle(handle);
    stage.captured = stage.captured || context.device().is_capturing(stream);
    if (stage.captured) return;
    const RequestName name{handle.stage, handle.layer};
    if (handle.sequence != stage.handle.sequence) name.over();
    if (kind != stage.kind) name.of_other_kind(stage.kind);
  }

  AwaitReplies awaiting(HostStage& stage, Kind kind, TimeLimit timeout) const {
    return {.rank = memory, .stage = stage.device, .timeout_ns = rank.resolve(timeout).count(), .kind = kind};
  }

  void raise_fault() {
    const std::optional<Fault> fault = context.take_fault();
    if (!fault) return;
    stages_[fault->stage].awaiting.store(0);
    raise_common(rank, *fault);
    ViewCache view;
    rank.refresh(view);
    const RequestName name{fault->stage, fault->layer};
    const uint64_t peers = fault->peers.words[0];
    const int peer = std::countr_zero(peers);
    switch (fault->code) {
      case Fault::Code::kUnroutable:
        refuse_route(rank.group(), *view, fault->header.count, fault->value);
      case Fault::Code::kTimeout:
        name.timed_out(rank, *view, Nanos(fault->value), peers);
      case Fault::Code::kLost:
        name.lost(rank, *view, peer);
      case Fault::Code::kBadReply:
        name.refused(rank, *view, peer, fault->header);
      case Fault::Code::kCancelled:
        name.cancelled();
      case Fault::Code::kOtherContents:
        throw InvalidArgument("out does not suit the reply of {} to {}, which has {}", view->describe(Role::kFfn, peer),
                              name.text(), describe_tensors(fault->header));
      case Fault::Code::kOtherRequest:
        throw InvalidArgument("{} is {} with a count of {}, which is not what was waited for", name.text(),
                              fault->header.kind == Kind::kRouted ? "routed" : "dense", fault->header.count);
      default:
        name.over();
    }
  }

  Context context;
  Rank rank;
  const RankMemory memory;
  kernels::Replicas replicas;

 private:
  std::deque<HostStage> stages_;
};

Attention::Attention(const Group& group, int rank, const DeviceOptions& device, const RankOptions& options)
    : impl_(std::make_unique<Impl>(group, rank, device, options)) {}
Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Handle Attention::dispatch(Stream stream, const Tensor& x, const Tensor& ids, const Tensor& weights,
                           const DispatchOptions& options) {
  const kernels::Routing routing = check_dispatch(impl_->rank, x, ids, weights, options.scales);
  HostStage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  impl_->check_free(stage);
  impl_->context.device().launch(
      stream, Pack{.rank = impl_->memory,
                   .stage = stage.device,
                   .routing = routing,
                   .replicas = impl_->replicas,
                   .x = static_cast<const std::byte*>(x.data),
                   .scales = options.scales ? static_cast<const std::byte*>(options.scales->data) : nullptr,
                   .layer = options.layer,
                   .serial = stage.handle.sequence + 1});
  return impl_->posted(stream, stage, Kind::kRouted, options.layer, x.shape[0]);
}

void Attention::combine(Stream stream, const Handle& handle, const MutableTensor& out, TimeLimit timeout) {
  HostStage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  impl_->check_open(stream, stage, handle, Kind::kRouted);
  check_range("the handle's tokens", handle.tokens, 0, group().moe ? group().max_tokens : 0);
  expect_tensor("out", out, dtype_of(group().dtype), {handle.tokens, group().hidden});
  AwaitReplies wait = impl_->awaiting(stage, Kind::kRouted, timeout);
  wait.tokens = handle.tokens;
  impl_->context.device().launch(stream, wait);
  impl_->context.device().launch(stream,
                                 Combine{impl_->memory, stage.device, wait.tokens, static_cast<std::byte*>(out.data)});
  stage.awaiting.store(0);
}

Handle Attention::send(Stream stream, std::span<const Tensor> tensors, const SendOptions& options) {
  HostStage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  impl_->check_free(stage);
  const DensePlan plan = stage.request.plan(tensors);
  plan.check_sources();
  auto launch = copy_into_block<PostRequest>(impl_->memory, stage.device.state, tensors, plan, stage.request.payload());
  launch.then.stage = stage.device;
  launch.then.serial = stage.handle.sequence + 1;
  launch.then.header.layer = options.layer;
  launch.then.header.ranks = readers_of(impl_->rank, options);
  impl_->context.device().launch(stream, launch);
  return impl_->posted(stream, stage, Kind::kDense, options.layer, 0);
}

void Attention::wait(Stream stream, const Handle& handle, std::span<const RankOutputs> out, TimeLimit timeout) {
  HostStage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  impl_->check_open(stream, stage, handle, Kind::kDense);
  const Unpacking unpacking(impl_->rank, out);
  AwaitReplies wait = impl_->awaiting(stage, Kind::kDense, timeout);
  unpacking.expect(wait.shapes);
  impl_->context.device().launch(stream, wait);
  unpacking.launch(
      impl_->context.device(), stream,
      Copy<FinishRequest>{
          .rank = impl_->memory, .workspace = stage.device.state, .filler = kNanBytes, .then = {stage.device}});
  stage.awaiting.store(0);
}

std::span<const RankTensors> Attention::peek(Stream stream, const Handle& handle, TimeLimit timeout) {
  HostStage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  impl_->context.check_not_capturing(stream, "a wait for replies of unknown shapes", "pass out");
  impl_->context.drain(impl_->rank, stream);
  impl_->check_open(stream, stage, handle, Kind::kDense);
  stage.request.follow_device();
  stage.request.check_open(stage.request.open_handle(), Kind::kDense);
  stage.awaiting.store(0);
  stage.peeking.store(handle.sequence);
  return stage.request.await_dense(timeout);
}

std::span<const MutableTensor> Attention::reserve(std::span<const Tensor> like, int stage_index) {
  HostStage& stage = impl_->stage(stage_index);
  const Request::Turn turn(stage.request);
  impl_->check_free(stage);
  stage.request.plan(like).locate(stage.reserved);
  return std::span(stage.reserved).first(like.size());
}

Handle Attention::last_request(int stage_index) const {
  HostStage& stage = impl_->stage(stage_index);
  const Request::Turn turn(stage.request);
  if (stage.kind == Kind::kNone) throw InvalidArgument("stage {} has no open request", stage_index);
  return stage.handle;
}

void Attention::cancel(Stream stream, const Handle& handle) {
  HostStage& stage = impl_->stage(handle.stage);
  impl_->check_handle(handle);
  impl_->context.check_not_capturing(stream, "cancel", "call it between replays");
  shared(impl_->context.board().cancelled[handle.stage]).store(handle.sequence);
  impl_->context.device().launch(stream, Withdraw{impl_->memory, stage.device, handle.sequence});
  uint64_t serial = handle.sequence;
  stage.awaiting.compare_exchange_strong(serial, 0);
  if (stage.peeking.load() == handle.sequence)
    stage.request.end_wait(impl_->rank.control().slot(handle.stage).sequence());
}

void Attention::check() {
  impl_->raise_fault();
  impl_->rank.check();
}

Timings Attention::timings(const Handle& handle) const { return read_timings(impl_->rank, handle); }
const Group& Attention::group() const { return impl_->rank.group(); }
void Attention::wait_ready(TimeLimit timeout) { impl_->rank.wait_ready(timeout); }
void Attention::close() { impl_->rank.close(); }

}  // namespace afdlink::gpu
