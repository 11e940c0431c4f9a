#include "afdlink/client/attention.h"

#include <deque>

#include "afdlink/base/bits.h"
#include "afdlink/client/arguments.h"
#include "afdlink/client/request.h"
#include "afdlink/client/stage_log.h"
#include "afdlink/kernels/cpu/routed.h"
#include "afdlink/proto/dense.h"

namespace afdlink {
namespace {

// A stage's request, and the private memory that its exchanges need.
struct Stage {
  Stage(Rank& rank, int index) : request(rank, index) {
    routes.resize(rank.group().max_tokens * rank.routed().topk);
    next_row_readers.resize(rank.group().moe ? rank.group().max_tokens : 0);
    row_readers = next_row_readers;
    if (const std::optional<Moe>& moe = rank.group().moe) {
      group_sums.resize(std::min<size_t>(moe->reduce_groups.size(), moe->topk / 2) * rank.routed().plain_row_bytes());
    }
  }

  Request request;

  std::array<kernels::Standing, kMaxFfnRanks> standings{};
  uint64_t standings_version = 0;  // Of the view that they come from.
  uint64_t undrained = 0;
  std::vector<Route> routes;
  std::vector<uint64_t> next_row_readers;  // A dispatch that is refused leaves the open request's alone.
  std::vector<uint64_t> row_readers;
  std::vector<std::byte> group_sums;

  std::array<MutableTensor, kMaxTensors> reserved;
};

}  // namespace

class Attention::Impl {
 public:
  Impl(const Group& group, int index, const RankOptions& options)
      : rank(group, Role::kAttention, index, options), replicas_(rank.group()) {
    for (int stage = 0; stage < group.stages; ++stage) stages_.emplace_back(rank, stage);
  }

  Stage& stage(int index) {
    rank.check_stage(index);
    return stages_[index];
  }

  // Touches only private memory, so that a refusal sends nothing.
  void route(Stage& stage, const kernels::Routing& routing) const {
    const View& view = stage.request.current_view();
    if (std::exchange(stage.standings_version, view.version) != view.version) {
      std::ranges::transform(view.peers, stage.standings.begin(), &PeerView::standing);
      stage.undrained = view.undrained();
    }
    const auto bad = kernels::route(rank.routed(), routing, replicas_.view(), stage.standings.data(),
                                    stage.routes.data(), stage.next_row_readers.data());
    if (bad) refuse_route(rank.group(), view, bad->token, bad->id);
  }

  Rank rank;

 private:
  const ReplicaTable replicas_;
  std::deque<Stage> stages_;
};

Attention::Attention(const Group& group, int rank, const RankOptions& options)
    : impl_(std::make_unique<Impl>(group, rank, options)) {}
Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Handle Attention::dispatch(const Tensor& x, const Tensor& ids, const Tensor& weights, const DispatchOptions& options) {
  const Nanos started = now();
  const Rank& rank = impl_->rank;
  const kernels::Routing routing = check_dispatch(rank, x, ids, weights, options.scales);
  Stage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  const Request::Choosing choosing(stage.request);
  impl_->route(stage, routing);

  stage.request.give_up();
  stage.row_readers.swap(stage.next_row_readers);
  const auto row_readers = std::span(stage.row_readers).first(routing.tokens);
  kernels::pack(rank.routed(), stage.routes.data(), row_readers, static_cast<const std::byte*>(x.data),
                options.scales ? static_cast<const std::byte*>(options.scales->data) : nullptr,
                stage.request.payload());
  std::ranges::copy(row_readers, rank.control().row_readers(options.stage));

  uint64_t needed = 0;
  for (const uint64_t readers : row_readers) needed |= readers;
  Header header;
  header.kind = Kind::kRouted;
  header.layer = options.layer;
  header.ranks = stage.undrained | needed;
  header.count = routing.tokens;
  header.payload_bytes = rank.routed().request_bytes(routing.tokens);
  return stage.request.post(header, needed, started);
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
  const uint64_t replied = request.await_replies(rank.resolve(timeout));
  std::array<const std::byte*, kMaxFfnRanks> blocks{};
  kernels::Replies replies{.blocks = std::span(blocks).first(rank.peers())};
  if (rank.has_reduce_groups())
    replies = {replies.blocks, &rank.reduce_groups(), request.summers(), stage.group_sums.data()};
  const std::array<uint32_t, kMaxFfnRanks> rows = kernels::count_rows(row_readers, replies);
  for (const int ffn : SetBits(replied)) {
    if (request.reply(ffn).count != rows[ffn]) request.reject_reply(ffn);
    blocks[ffn] = request.reply_blocks(ffn).payload(handle.stage);
  }
  kernels::combine(rank.routed(), row_readers, replies, static_cast<std::byte*>(out.data));
  request.finish();
}

Handle Attention::send(std::span<const Tensor> tensors, const SendOptions& options) {
  const Nanos started = now();
  Stage& stage = impl_->stage(options.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  Header header;
  header.layer = options.layer;
  header.ranks = readers_of(impl_->rank, options);
  const DensePlan plan = stage.request.plan(tensors);
  plan.check_sources();

  stage.request.give_up();
  plan.write(header);
  return stage.request.post(header, header.ranks, started);
}

Attention::Replies Attention::wait(const Handle& handle, TimeLimit timeout) {
  Stage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_open(handle, Kind::kDense);
  const Replies replies = stage.request.await_dense(timeout);
  stage.request.finish();
  return replies;
}

void Attention::wait(const Handle& handle, const std::function<void(Replies)>& consume, TimeLimit timeout) {
  Stage& stage = impl_->stage(handle.stage);
  const Request::Turn turn(stage.request);
  stage.request.check_open(handle, Kind::kDense);
  consume(stage.request.await_dense(timeout));
  stage.request.finish();
}

std::span<const MutableTensor> Attention::reserve(std::span<const Tensor> like, int stage_index) {
  Stage& stage = impl_->stage(stage_index);
  const Request::Turn turn(stage.request);
  stage.request.check_free();
  stage.request.plan(like).locate(stage.reserved);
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
Timings Attention::timings(const Handle& handle) const { return read_timings(impl_->rank, handle); }
const Group& Attention::group() const { return impl_->rank.group(); }
void Attention::wait_ready(TimeLimit timeout) { impl_->rank.wait_ready(timeout); }
void Attention::check() const { impl_->rank.check(); }
void Attention::close() { impl_->rank.close(); }

}  // namespace afdlink
