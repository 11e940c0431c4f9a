#include "afdlink/client/attention.h"

#include <deque>

#include "afdlink/base/bits.h"
#include "afdlink/client/request.h"
#include "afdlink/kernels/cpu/routed.h"
#include "afdlink/proto/dense.h"

namespace afdlink {
namespace {

// How gladly new work is given to a rank; lower is better.
enum class Standing : uint8_t { kReady, kDrained, kSuspect, kAwaited, kLost };

Standing standing(const PeerView& peer) {
  if (peer.presence != Presence::kLive) return peer.presence == Presence::kLost ? Standing::kLost : Standing::kAwaited;
  if (peer.suspect) return Standing::kSuspect;
  return peer.drain != 0 ? Standing::kDrained : Standing::kReady;
}

// Each expert gets those of its replicas that have the best standing.
void list_replicas(const Moe& moe, const View& view, kernels::ReplicaTable& table) {
  std::vector<std::vector<Route>> by_expert(moe.experts);
  std::vector<Standing> best(moe.experts, Standing::kAwaited);
  for (size_t ffn = 0; ffn < moe.placement.size(); ++ffn) {
    const Standing own = standing(view.peers[ffn]);
    for (uint16_t local = 0; const int id : moe.placement[ffn]) {
      if (own < best[id]) by_expert[id].clear();
      best[id] = std::min(best[id], own);
      if (own == best[id]) by_expert[id].push_back({static_cast<uint16_t>(ffn), local});
      ++local;
    }
  }
  table = {{0}, {}};
  for (const std::vector<Route>& replicas : by_expert) {
    table.replicas.insert(table.replicas.end(), replicas.begin(), replicas.end());
    table.starts.push_back(table.replicas.size());
  }
}

// A stage's request, and the private memory that its exchanges need.
struct Stage {
  Stage(Rank& rank, int index) : request(rank, index), reply_tensors(rank.peers()) {
    routes.resize(rank.group().max_tokens * rank.routed().topk);
    next_row_readers.resize(rank.group().moe ? rank.group().max_tokens : 0);
    row_readers = next_row_readers;
    replies.reserve(rank.peers());
  }

  Request request;

  kernels::ReplicaTable replicas;
  uint64_t replicas_version = 0;  // Of the view that they come from.
  uint64_t undrained = 0;
  std::vector<Route> routes;
  std::vector<uint64_t> next_row_readers;  // A dispatch that is refused leaves the open request's alone.
  std::vector<uint64_t> row_readers;

  std::array<MutableTensor, kMaxTensors> reserved;
  std::vector<std::array<Tensor, kMaxTensors>> reply_tensors;
  std::vector<RankTensors> replies;
};

}  // namespace

class Attention::Impl {
 public:
  Impl(const Group& group, int index, const RankOptions& options) : rank(group, Role::kAttention, index, options) {
    for (int stage = 0; stage < group.stages; ++stage) stages_.emplace_back(rank, stage);
  }

  Stage& stage(int index) {
    rank.check_stage(index);
    return stages_[index];
  }

  kernels::Routing check_dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                  const std::optional<Tensor>& scales) const {
    const Group& group = rank.group();
    if (!group.moe) throw InvalidArgument("group '{}' has no moe, so it cannot dispatch", group.name);
    if (x.shape.size() != 2) throw InvalidArgument("x must be [tokens, {}], not {}", group.hidden, to_string(x.shape));
    const int64_t tokens = x.shape[0];
    if (tokens < 0 || tokens > group.max_tokens) {
      throw InvalidArgument("x has {} rows, and the group's max_tokens is {}", tokens, group.max_tokens);
    }
    if (scales) {
      if (!rank.routed().quantised()) throw InvalidArgument("scales need a group whose wire is fp8_e4m3");
      expect_tensor("scales", *scales, kFloat32, {tokens, static_cast<int64_t>(rank.routed().scale_count())});
    }
    const Dtype dtype = dtype_of(group.dtype);
    expect_tensor("x", x, scales ? kFp8E4m3 : dtype, {tokens, group.hidden});
    expect_tensor("topk_ids", ids, ids.dtype == kInt32 ? kInt32 : kInt64, {tokens, group.moe->topk});
    expect_tensor("topk_weights", weights, weights.dtype == dtype ? dtype : kFloat32, ids.shape);
    return {.tokens = static_cast<uint64_t>(tokens),
            .ids = ids.data,
            .wide_ids = ids.dtype == kInt64,
            .weights = weights.data,
            .weight_type = weights.dtype == dtype ? group.dtype : Float::kFloat32,
            .sender = static_cast<uint64_t>(rank.rank())};
  }

  // Touches only private memory, so that a refusal sends nothing.
  void route(Stage& stage, const kernels::Routing& routing, const Moe& moe) const {
    const View& view = stage.request.current_view();
    if (std::exchange(stage.replicas_version, view.version) != view.version) {
      list_replicas(moe, view, stage.replicas);
      stage.undrained = 0;
      for (int ffn = 0; ffn < rank.peers(); ++ffn) stage.undrained |= view.peers[ffn].drain == 0 ? bit(ffn) : 0;
    }
    const auto bad =
        kernels::route(rank.routed(), routing, stage.replicas, stage.routes.data(), stage.next_row_readers.data());
    if (!bad) return;
    if (bad->id < 0 || bad->id >= moe.experts) {
      throw InvalidArgument("token {} has expert id {}; ids must be from 0 to {}, or -1 for none", bad->token, bad->id,
                            moe.experts - 1);
    }
    const auto holds = [&](int ffn) { return std::ranges::count(moe.placement[ffn], bad->id) != 0; };
    throw PeerLost("expert {} has no live replica: it is on {}", bad->id, view.describe_all(Role::kFfn, holds));
  }

  DensePlan plan_request(Stage& stage, std::span<const Tensor> tensors) const {
    return {tensors, stage.request.payload(), rank.group().request_bytes.value_or(0), "request_bytes"};
  }

  Replies await_dense(Stage& stage, const Handle& handle, TimeLimit timeout) const {
    Request& request = stage.request;
    request.check_open(handle, Kind::kDense);
    const uint64_t replied = request.await_replies(rank.resolve(timeout));
    stage.replies.clear();
    for (const int ffn : SetBits(replied)) {
      const PeerBlocks& blocks = request.reply_blocks(ffn);
      auto& tensors = stage.reply_tensors[ffn];
      if (!read_dense(request.reply(ffn), blocks.payload(handle.stage), blocks.block_bytes(), tensors)) {
        request.reject_reply(ffn);
      }
      stage.replies.push_back({ffn, std::span(tensors).first(request.reply(ffn).count)});
    }
    return stage.replies;
  }

  Rank rank;

 private:
  std::deque<Stage> stages_;
};

Attention::Attention(const Group& group, int rank, const RankOptions& options)
    : impl_(std::make_unique<Impl>(group, rank, options)) {}
Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Handle Attention::dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights, const DispatchOptions& options) {
  const Rank& rank = impl_->rank;
  const kernels::Routing routing = impl_->check_dispatch(x, ids, weights, options.scales);
  Stage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  const Request::Choosing choosing(stage.request);
  impl_->route(stage, routing, *rank.group().moe);

  stage.request.give_up();
  stage.row_readers.swap(stage.next_row_readers);
  const auto row_readers = std::span(stage.row_readers).first(routing.tokens);
  kernels::pack(rank.routed(), stage.routes.data(), row_readers, static_cast<const std::byte*>(x.data),
                options.scales ? static_cast<const float*>(options.scales->data) : nullptr, stage.request.payload());
  std::ranges::copy(row_readers, rank.control().row_readers(options.stage));

  uint64_t needed = 0;
  for (const uint64_t readers : row_readers) needed |= readers;
  Header header;
  header.kind = Kind::kRouted;
  header.layer = options.layer;
  header.ranks = stage.undrained | needed;
  header.count = routing.tokens;
  header.payload_bytes = rank.routed().request_bytes(routing.tokens);
  return stage.request.post(header, needed);
}

void Attention::combine(const Handle& handle, const MutableTensor& out, TimeLimit timeout) {
  const Rank& rank = impl_->rank;
  Stage& stage = impl_->stage(handle.stage);
  Request& request = stage.request;
  const Request::Turn turn(request);
  request.check_open(handle, Kind::kRouted);
  const int64_t tokens = request.open_handle().tokens;
  expect_tensor("out", out, dtype_of(rank.group().dtype), {tokens, rank.group().hidden});

  const auto row_readers = std::span(stage.row_readers).first(tokens);
  std::array<uint32_t, kMaxFfnRanks> rows{};
  for (const uint64_t readers : row_readers) {
    for (const int ffn : SetBits(readers)) ++rows[ffn];
  }
  std::array<const std::byte*, kMaxFfnRanks> blocks{};
  for (const int ffn : SetBits(request.await_replies(rank.resolve(timeout)))) {
    if (request.reply(ffn).count != rows[ffn]) request.reject_reply(ffn);
    blocks[ffn] = request.reply_blocks(ffn).payload(handle.stage);
  }
  kernels::combine(rank.routed(), row_readers, std::span(blocks).first(rank.peers()),
                   static_cast<std::byte*>(out.data));
  request.finish();
}

Handle Attention::send(std::span<const Tensor> tensors, const SendOptions& options) {
  Stage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  Header header;
  header.layer = options.layer;
  header.ranks = options.to ? 0 : low_bits(impl_->rank.peers());
  for (const int ffn : options.to.value_or(std::span<const int>())) {
    check_range("a rank in `to`", ffn, 0, impl_->rank.peers() - 1);
    header.ranks |= bit(ffn);
  }
  const DensePlan plan = impl_->plan_request(stage, tensors);
  plan.check_sources();

  stage.request.give_up();
  plan.write(header);
  return stage.request.post(header, header.ranks);
}

Attention::Replies Attention::wait(const Handle& handle, TimeLimit timeout) {
  Stage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  const Replies replies = impl_->await_dense(stage, handle, timeout);
  stage.request.finish();
  return replies;
}

void Attention::wait(const Handle& handle, const std::function<void(Replies)>& consume, TimeLimit timeout) {
  Stage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  consume(impl_->await_dense(stage, handle, timeout));
  stage.request.finish();
}

std::span<const MutableTensor> Attention::reserve(std::span<const Tensor> like, int stage_index) {
  Stage& stage = impl_->stage(stage_index);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  impl_->plan_request(stage, like).locate(stage.reserved);
  stage.request.give_up();
  return std::span(stage.reserved).first(like.size());
}

Handle Attention::open_request(int stage) const {
  Request& request = impl_->stage(stage).request;
  const Request::Turn turn(request);
  return request.open_handle();
}

std::shared_ptr<const void> Attention::pin_replies(int stage) const { return impl_->stage(stage).request.last_view(); }
void Attention::cancel(const Handle& handle) { impl_->stage(handle.stage).request.cancel(handle); }
const Group& Attention::group() const { return impl_->rank.group(); }
void Attention::wait_ready(TimeLimit timeout) { impl_->rank.wait_ready(timeout); }
void Attention::check() const { impl_->rank.check(); }
void Attention::close() { impl_->rank.close(); }

}  // namespace afdlink
