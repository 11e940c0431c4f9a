#include "afdlink/client/inbox.h"
#include "afdlink/kernels/cpu/routed.h"

namespace afdlink {

BatchState::BatchState(const Rank& rank)
    : wanted(rank.peers()),
      missing(rank.peers()),
      by_sender(rank.peers()),
      routes(rank.routed(), rank.peers(), rank.group().moe && !rank.on_gpu() ? rank.group().max_tokens : 0,
             static_cast<int>(rank.local_experts())) {
  candidates.reserve(static_cast<size_t>(rank.peers()) * rank.group().stages);
  watched.reserve(rank.peers());
  requests.reserve(rank.peers());
  tensors.reserve(rank.peers());
  if (std::popcount(rank.reduce_groups()[rank.rank()]) > 1) row_writers.resize(rank.group().max_tokens);
}

void BatchState::list_tensors() {
  tensors.clear();
  if (kind != Kind::kDense) return;
  for (const OpenRequest& request : requests) {
    const Taken& taken = by_sender[request.sender];
    tensors.push_back({request.sender, std::span(taken.tensors).first(taken.header.count)});
  }
}

Batch::Batch(std::shared_ptr<Inbox> inbox, std::unique_ptr<BatchState> state)
    : inbox_(std::move(inbox)), state_(std::move(state)) {}

Batch::Batch(Batch&&) noexcept = default;

Batch& Batch::operator=(Batch other) noexcept {
  inbox_.swap(other.inbox_);
  state_.swap(other.state_);
  return *this;
}

Batch::~Batch() {
  if (state_) inbox_->recycle(std::move(state_));
}

bool Batch::routed() const { return state_->kind == Kind::kRouted; }
int Batch::layer() const { return state_->layer; }
std::span<const OpenRequest> Batch::requests() const { return state_->requests; }
std::span<const RankTensors> Batch::tensors() const { return state_->tensors; }
std::shared_ptr<const void> Batch::pin_tensors() const { return state_->view; }
int64_t Batch::rows() const { return shapes().rows(); }
const RowShapes& Batch::shapes() const { return state_->shapes.value(); }
const RowTensors& Batch::gathered() const { return state_->gathered; }
std::span<const int64_t> Batch::offsets() const { return {state_->routes.plan.offsets, experts().size()}; }
std::span<const int64_t> Batch::counts() const { return {state_->routes.plan.counts, experts().size()}; }

std::span<const int> Batch::experts() const {
  const Rank& rank = inbox_->rank();
  const std::optional<Moe>& moe = rank.group().moe;
  return routed() && moe ? moe->placement[rank.rank()] : std::span<const int>();
}

void Batch::gather(const RowTensors& targets) {
  if (!routed() || (state_->answered && (targets.tokens || targets.scales))) {
    throw InvalidArgument("only a routed batch that is unanswered has rows to gather");
  }
  kernels::permute(inbox_->rank().routed(), state_->routes.plan, shapes().arrangement(), shapes().check(targets));
  for (const auto& [name, member] : RowTensors::kFields) {
    if (targets.*member) state_->gathered.*member = targets.*member;
  }
}

}  // namespace afdlink
