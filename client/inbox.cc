#include "afdlink/client/inbox.h"

#include <algorithm>

#include "afdlink/base/bits.h"
#include "afdlink/client/arguments.h"

namespace afdlink {
namespace {

constexpr Nanos kAtOnce{0};
constexpr Nanos kNever = Nanos::max();

bool alike(const Candidate& a, const Candidate& b) { return a.kind == b.kind && a.request.layer == b.request.layer; }

uint64_t row_cap(const Group& group, int rank, const FfnOptions& options) {
  if (!options.max_batch_rows) return UINT64_MAX;
  const uint64_t one_sender = capacity(group, rank) / group.attention_ranks;
  if (*options.max_batch_rows >= one_sender) return *options.max_batch_rows;
  throw InvalidArgument("max_batch_rows is {}, and one sender can bring {} rows", *options.max_batch_rows, one_sender);
}

}  // namespace

Header failure_header(std::string_view reason) {
  Header header;
  header.kind = Kind::kFailure;
  header.detail = {};
  header.count = reason.copy(reinterpret_cast<char*>(header.detail.data()), sizeof header.detail);
  header.detail_words = ceil_div(header.count, sizeof(uint64_t));
  return header;
}

void throw_senders_lost(const View& view, const std::function<bool(int)>& wanted) {
  throw PeerLost("none of senders is left: {}", view.describe_all(Role::kAttention, wanted));
}

void throw_no_request(const Rank& rank, const View& view, Nanos timeout, std::optional<int> stage,
                      const std::function<bool(int)>& missing) {
  rank.time_out(timeout, fmt::format("a request{} from {}", stage ? fmt::format(" on stage {}", *stage) : "",
                                     view.describe_all(Role::kAttention, missing)));
}

Inbox::Inbox(const Group& group, int rank, const FfnOptions& options, Accelerator* accelerator)
    : max_batch_rows_(row_cap(resolved(group), rank, options)),
      linger_(Rank::to_nanos("linger", options.linger)),
      rank_(group, Role::kFfn, rank, options, accelerator),
      summer_(*this, Rank::to_nanos("sum_wait", options.sum_wait)) {
  for (int block = 0; block < group.attention_ranks * group.stages; ++block)
    slots_.emplace_back(rank_.control().slot(block));
  recycle(idle_state());
}

std::unique_ptr<BatchState> Inbox::idle_state() {
  std::unique_ptr<BatchState> batch = idle_states_.take();
  return batch ? std::move(batch) : std::make_unique<BatchState>(rank_);
}

void Inbox::recycle(std::unique_ptr<BatchState> batch) {
  release_all(*batch);
  for (const OpenRequest& request : batch->requests) batch->routes.drop(request.sender);
  batch->requests.clear();
  idle_states_.put(std::move(batch));
}

// ---- Forming a batch

void Inbox::form(BatchState& batch, const ReceiveOptions& options) {
  if (options.stage) rank_.check_stage(*options.stage);
  mark_senders(options.senders, batch.wanted);

  const Nanos timeout = rank_.resolve(options.timeout);
  rank_.check();

  Nanos due = kNever;
  const auto due_changed = [&] {
    scan(batch, options);
    const Nanos before = std::exchange(due, due_time(batch, options));
    return due != before;
  };
  const Nanos deadline = now() + timeout;
  due_changed();
  while (true) {
    const Nanos time = due == kAtOnce ? kAtOnce : now();
    const bool lingering = !options.stage && !batch.candidates.empty();
    if (time >= due || (time >= deadline && lingering)) {
      if (take_batch(batch)) return;
      due_changed();
    } else if (time >= deadline) {
      time_out(batch, options, timeout);
    } else {
      rank_.wait(std::min(due, deadline) - time, due_changed);
    }
  }
}

bool Inbox::read_open(const PeerView& sender, int stage, uint64_t last_taken, Header& header) const {
  const HeaderSlot& slot = sender.blocks->slot(stage);
  // Asking whether it is closed costs a cache miss, and a sender that we are following does not finish without us.
  return slot.read(header) != 0 && (header.kind == Kind::kRouted || header.kind == Kind::kDense) &&
         header.incarnation == sender.incarnation && (header.ranks & bit(rank_.rank())) != 0 &&
         (ticket(header) == last_taken + 1 || !slot.is_closed(header.sequence));
}

void Inbox::scan(BatchState& batch, const ReceiveOptions& options) {
  const uint64_t put_backs = put_backs_.load();
  if (rank_.refresh(batch.view) || batch.put_backs != put_backs) {
    batch.put_backs = put_backs;
    batch.watched.clear();
    for (int sender = 0; const PeerView& peer : batch.view->peers) {
      if (peer.presence == Presence::kLive) batch.watched.push_back({sender, &peer.blocks->publications()});
      ++sender;
    }
  }
  batch.candidates.clear();
  for (Watched& one : batch.watched) {
    if (batch.wanted[one.sender] == 0) continue;
    const std::optional<uint64_t> publications =
        one.busy_for == 0 ? std::optional(one.publications->load()) : std::nullopt;
    if (publications && publications == one.quiet_at) continue;
    const bool quiet = scan_stages(batch, one.sender, options.stage);
    one.busy_for = quiet ? std::max(one.busy_for - 1, 0) : Watched::kScansUntilQuiet;
    one.quiet_at = quiet ? publications : std::nullopt;
  }
  std::ranges::sort(batch.candidates, {}, &Candidate::posted);
}

// Lists the sender's candidates. Returns whether none of its stages can have one before it publishes again.
bool Inbox::scan_stages(BatchState& batch, int sender, std::optional<int> only) {
  const PeerView& peer = batch.view->peers[sender];
  bool quiet = !only || rank_.group().stages == 1;
  Header header;
  for (int stage = only.value_or(0), end = only ? stage + 1 : rank_.group().stages; stage < end; ++stage) {
    Slot& slot = slot_of(sender, stage);
    const uint64_t taken = slot.taken.load();
    const uint64_t sequence = peer.blocks->slot(stage).sequence();
    if (sequence == 0 || peer.incarnation + sequence == taken) continue;
    if (!read_open(peer, stage, taken, header) || ticket(header) == taken) continue;
    quiet = false;
    if (slot.held.load()) continue;
    const Nanos due = slot.passed_over.load() == ticket(header) ? slot.due.load() : kNever;
    if (header.posted_ns == 0 && slot.seen.exchange(ticket(header)) != ticket(header)) slot.seen_at.store(now());
    const Nanos posted = header.posted_ns != 0 ? Nanos(header.posted_ns) : slot.seen_at.load();
    batch.candidates.push_back({{sender, stage, header.layer}, header.kind, ticket(header), posted, due});
  }
  return quiet;
}

Nanos Inbox::due_time(BatchState& batch, const ReceiveOptions& options) const {
  if (batch.candidates.empty() && !options.senders) return kNever;
  // On arrival, only requests that can join the oldest one count.
  std::ranges::fill(batch.missing, 1);
  Nanos due = kNever;
  for (const Candidate& candidate : batch.candidates) {
    if (options.stage || alike(candidate, batch.candidates.front())) batch.missing[candidate.request.sender] = 0;
    due = std::min(due, options.stage ? candidate.due : std::min(candidate.posted, kForever) + linger_);
  }
  bool complete = true;
  bool all_lost = true;
  for (int sender = 0; sender < rank_.peers(); ++sender) {
    const PeerView& peer = batch.view->peers[sender];
    const bool present = batch.wanted[sender] != 0 && peer.presence != Presence::kLost;
    const bool expected = present && (peer.responsive() || (options.stage && options.senders));
    if (!expected) batch.missing[sender] = 0;
    complete = complete && batch.missing[sender] == 0;
    all_lost = all_lost && !present;
  }
  if (all_lost && options.senders)
    throw_senders_lost(*batch.view, [&](int sender) { return batch.wanted[sender] != 0; });
  return complete && !batch.candidates.empty() ? kAtOnce : due;
}

void Inbox::time_out(const BatchState& batch, const ReceiveOptions& options, Nanos timeout) const {
  const auto missing = [&](int sender) {
    return (batch.candidates.empty() ? batch.wanted : batch.missing)[sender] != 0;
  };
  throw_no_request(rank_, *batch.view, timeout, options.stage, missing);
}

bool Inbox::take_batch(BatchState& batch) {
  const Candidate& oldest = batch.candidates.front();
  batch.kind = oldest.kind;
  batch.layer = oldest.request.layer;
  batch.taken_at = now();
  batch.requests.clear();
  std::ranges::fill(batch.missing, 1);
  uint64_t rows = 0;
  for (const Candidate& candidate : batch.candidates) {
    if (!alike(candidate, oldest)) {
      pass_over(candidate, kCatchUp);
    } else if (batch.missing[candidate.request.sender] != 0 && take(batch, candidate, rows)) {
      batch.missing[candidate.request.sender] = 0;
      batch.requests.push_back(candidate.request);
    }
  }
  std::ranges::sort(batch.requests, {}, &OpenRequest::sender);
  return !batch.requests.empty();
}

bool Inbox::take(BatchState& batch, const Candidate& candidate, uint64_t& rows) {
  const auto [sender, stage, layer] = candidate.request;
  Slot& slot = slot_of(sender, stage);
  if (slot.held.exchange(true)) return false;
  Taken& taken = batch.by_sender[sender];
  taken.stage = stage;
  taken.queued = batch.taken_at - candidate.posted;
  taken.computed.reset();
  taken.holds_reply_block = true;

  const uint64_t last_taken = slot.taken.load();
  const bool open = last_taken != candidate.ticket && slot.view_version <= batch.view->version &&
                    read_open(batch.view->peers[sender], stage, last_taken, taken.header) &&
                    ticket(taken.header) == candidate.ticket;
  const bool valid = open && parse(batch, sender, taken);
  const uint64_t own_rows = valid && batch.kind == Kind::kRouted ? taken.rows : 0;
  const bool fits = own_rows <= max_batch_rows_ - rows;
  if (open && fits) {
    slot.taken.store(candidate.ticket, std::memory_order_release);
    slot.view_version = batch.view->version;
    rows += own_rows;
  }
  if (!fits) {
    pass_over(candidate, 0s);
    batch.routes.drop(sender);
  }
  if (open && !valid && !rank_.on_gpu()) {
    // If it was torn, its sender has given it up and ignores this. Only its device writes a GPU rank's replies.
    fail(batch, sender, "the request is malformed");
  } else {
    taken.holds_reply_block = false;
    slot.held.store(false, std::memory_order_release);
  }
  return valid && fits;
}

bool Inbox::parse(BatchState& batch, int sender, Taken& taken) const {
  const PeerBlocks& blocks = *batch.view->peers[sender].blocks;
  const std::byte* payload = blocks.payload(taken.stage);
  if (taken.header.kind != batch.kind) return false;
  if (batch.kind == Kind::kDense) return read_dense(taken.header, payload, blocks.block_bytes(), taken.tensors);
  if (!rank_.group().moe || std::cmp_greater(taken.header.count, rank_.group().max_tokens)) return false;
  // A GPU rank's host never sees the routes, and so reckons with the most that the tokens can make.
  const std::optional<uint64_t> rows =
      rank_.on_gpu() ? Arrangement().capacity(taken.header.count, rank_.routed().topk, rank_.local_experts())
                     : batch.routes.read(sender, payload, taken.header.count, rank_.rank());
  taken.rows = rows.value_or(0);
  return rows.has_value();
}

void Inbox::pass_over(const Candidate& candidate, Nanos delay) {
  Slot& slot = slot_of(candidate.request.sender, candidate.request.stage);
  slot.due.store(std::min(candidate.due, now() + delay));
  slot.passed_over.store(candidate.ticket);
}

void Inbox::put_back(BatchState& batch) {
  for (const OpenRequest& request : batch.requests) {
    Taken& taken = batch.by_sender[request.sender];
    Slot& slot = slot_of(request.sender, request.stage);
    uint64_t expected = ticket(taken.header);
    slot.taken.compare_exchange_strong(expected, 0);
    if (taken.holds_reply_block) release(slot, taken);
  }
  put_backs_.fetch_add(1);
  rank_.wake_own_threads();
}

std::vector<OpenRequest> Inbox::pending() {
  ViewCache view;
  rank_.refresh(view);
  std::vector<OpenRequest> open;
  Header header;
  for (int sender = 0; sender < rank_.peers(); ++sender) {
    const PeerView& peer = view->peers[sender];
    for (int stage = 0; stage < rank_.group().stages && peer.presence == Presence::kLive; ++stage) {
      const Slot& slot = slot_of(sender, stage);
      if (read_open(peer, stage, slot.taken.load(), header) && slot.answered.load() != ticket(header)) {
        open.push_back({sender, stage, header.layer});
      }
    }
  }
  return open;
}

// ---- Replying

std::byte* Inbox::hold_reply_block(BatchState& batch, int sender) {
  Taken& taken = batch.by_sender[sender];
  Slot& slot = slot_of(sender, taken.stage);
  const auto current = [&] { return slot.taken.load() == ticket(taken.header); };
  while (!taken.holds_reply_block && current()) {
    taken.holds_reply_block = !slot.held.exchange(true);
    if (!taken.holds_reply_block) std::this_thread::yield();  // Another thread is taking the next request.
  }
  if (!current()) {
    if (taken.holds_reply_block) release(slot, taken);
    return nullptr;
  }
  return rank_.payload(block_of(sender, taken.stage));
}

std::byte* Inbox::begin_reply(BatchState& batch, int sender) {
  std::byte* payload = hold_reply_block(batch, sender);
  const Taken& taken = batch.by_sender[sender];
  Slot& slot = slot_of(sender, taken.stage);
  if (payload != nullptr && std::exchange(slot.replied_to, taken.header.incarnation) != taken.header.incarnation) {
    // The sender's predecessor may only be frozen, halfway through the old reply. It must be able to tell.
    Header withdrawn;
    rank_.publish(block_of(sender, taken.stage), withdrawn);
  }
  return payload;
}

void Inbox::finish_reply(BatchState& batch, int sender, Header& header) {
  Taken& taken = batch.by_sender[sender];
  header.sequence = taken.header.sequence;
  header.incarnation = taken.header.incarnation;
  header.layer = taken.header.layer;
  header.ranks |= bit(rank_.rank());
  const Nanos time = now();
  const Nanos computed = taken.computed.value_or(time);
  header.posted_ns = time.count();
  header.times = {taken.header.times.wire_ns, ShortSpan((taken.queued + time - computed).count()),
                  ShortSpan((computed - batch.taken_at).count())};
  rank_.publish(block_of(sender, taken.stage), header);

  // The batch keeps its own view, which its borrowed tensors point into.
  if (ViewCache newer; !rank_.is_current(*batch.view) && rank_.refresh(newer)) {
    newer->wake_reader(sender);
  } else {
    batch.view->wake_reader(sender);
  }
  Slot& slot = slot_of(sender, taken.stage);
  slot.answered.store(ticket(header), std::memory_order_release);
  release(slot, taken);
}

void Inbox::fail(BatchState& batch, int sender, std::string_view reason) {
  if (begin_reply(batch, sender) == nullptr) return;
  Header header = failure_header(reason);
  finish_reply(batch, sender, header);
}

void Inbox::release_all(BatchState& batch) {
  for (const OpenRequest& request : batch.requests) {
    Taken& taken = batch.by_sender[request.sender];
    if (taken.holds_reply_block) release(slot_of(request.sender, request.stage), taken);
  }
}

void Inbox::release(Slot& slot, Taken& taken) {
  taken.holds_reply_block = false;
  slot.held.store(false);
  rank_.wake_own_threads();  // One of them may have passed the slot by.
}

}  // namespace afdlink
