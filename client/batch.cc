#include "afdlink/client/arguments.h"
#include "afdlink/client/inbox.h"

namespace afdlink {

BatchState::BatchState(const Rank& rank) : wanted(rank.peers()), missing(rank.peers()) {
  const Group& group = rank.group();
  const size_t experts = rank.local_experts();
  candidates.reserve(static_cast<size_t>(rank.peers()) * group.stages);
  requests.reserve(rank.peers());
  by_sender.reserve(rank.peers());
  for (int sender = 0; sender < rank.peers(); ++sender) {
    by_sender.emplace_back(
        kernels::Selection(experts == 0 || rank.on_gpu() ? 0 : group.max_tokens, rank.routed().topk, experts));
  }
  selections.reserve(rank.peers());
  offsets.resize(experts);
  counts.resize(experts);
  rows = {offsets, counts};
  tensors.reserve(rank.peers());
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
int64_t Batch::rows() const { return static_cast<int64_t>(state_->rows.total); }
std::span<const int64_t> Batch::offsets() const { return std::span(state_->offsets).first(experts().size()); }
std::span<const int64_t> Batch::counts() const { return std::span(state_->counts).first(experts().size()); }

std::span<const int> Batch::experts() const {
  const Rank& rank = inbox_->rank();
  const std::optional<Moe>& moe = rank.group().moe;
  return routed() && moe ? moe->placement[rank.rank()] : std::span<const int>();
}

MutableTensor Batch::tokens() const {
  const Rank& rank = inbox_->rank();
  return {state_->tokens, row_dtype(rank.routed()), {rows(), rank.group().hidden}};
}

std::optional<MutableTensor> Batch::scales() const {
  const RoutedLayout& layout = inbox_->rank().routed();
  if (!layout.quantised()) return std::nullopt;
  return MutableTensor{state_->scales, kFloat32, {rows(), static_cast<int64_t>(layout.scale_count())}};
}

void Batch::gather(const MutableTensor& tokens, const std::optional<MutableTensor>& scales) {
  if (!routed() || state_->answered) throw InvalidArgument("only a routed batch that is unanswered has rows to gather");
  const RoutedLayout& layout = inbox_->rank().routed();
  check_gather(layout, rows(), tokens, scales);
  state_->tokens = tokens.data;
  state_->scales = scales ? scales->data : nullptr;
  kernels::permute(layout, state_->selections, state_->rows, static_cast<std::byte*>(state_->tokens),
                   static_cast<float*>(state_->scales));
}

}  // namespace afdlink
