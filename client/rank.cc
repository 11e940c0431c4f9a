#include "afdlink/client/rank.h"

#include <algorithm>

#include "afdlink/base/paths.h"
#include "afdlink/base/random.h"

namespace afdlink {
namespace {

constexpr Nanos kAttentionTimeout = 30s;
// An attach waits for the rank's own timeout, within these bounds.
constexpr Nanos kMinAttachTimeout = 5s;
constexpr Nanos kMaxAttachTimeout = 30s;

int checked_rank(const Group& group, Role role, int rank) {
  check_range(fmt::format("the {} rank", to_string(role)), rank, 0, group.ranks(role) - 1);
  return rank;
}

Nanos own_timeout(Role role, TimeLimit timeout) {
  if (timeout) return Rank::to_nanos("timeout", *timeout);
  return role == Role::kAttention ? kAttentionTimeout : kForever;
}

}  // namespace

std::string socket_of(const RankOptions& options) {
  return options.socket.empty() ? default_rank_socket() : options.socket;
}

Rank::Rank(const Group& group, Role role, int rank, const RankOptions& options, Accelerator* accelerator)
    : group_(resolved(group)),
      role_(role),
      rank_(checked_rank(group_, role, rank)),
      timeout_(own_timeout(role, options.timeout)),
      check_interrupt_(options.check_interrupt),
      incarnation_(random_id()),
      routed_(routed_layout(group_)),
      reduce_groups_(afdlink::reduce_groups(group_)),
      layout_(outbox_layout(group_, role)),
      host_memory_(accelerator != nullptr ? nullptr : std::make_unique<OwnMemory>(layout_)),
      memory_(accelerator != nullptr ? accelerator->memory() : *host_memory_),
      background_(new Background(options.network, socket_of(options),
                                 {.group = group_,
                                  .role = role,
                                  .rank = rank,
                                  .incarnation = incarnation_,
                                  .memory = memory_.description,
                                  .for_user = options.for_user},
                                 memory_, accelerator)),
      attachment_(background_->attachment()) {
  if (options.network != nullptr) return;
  const Nanos timeout = std::clamp(timeout_, kMinAttachTimeout, kMaxAttachTimeout);
  if (!wait(timeout, [&] { return attachment_.state() == Attachment::State::kAttached; })) {
    const std::string trouble = attachment_.view()->trouble;
    throw Unavailable("cannot attach {} in {:g} s: {}", rank_name(role, rank), Seconds(timeout).count(),
                      trouble.empty() ? "the server does not answer" : trouble);
  }
}

void Rank::wait_for_gpu(const std::function<bool()>& ready) {
  wait_until(kForever, ready, [&](Nanos /*limit*/) {
    if (check_interrupt_) check_interrupt_();
    return bell().sleep(kGpuSleep, ready);
  });
}

Nanos Rank::to_nanos(const char* what, Seconds duration) {
  if (!(duration.count() >= 0)) throw InvalidArgument("{} is {} s; it must be 0 or more", what, duration.count());
  return duration >= kForever ? kForever : std::chrono::duration_cast<Nanos>(duration);
}

void Rank::wait_ready(TimeLimit timeout) {
  check();
  ViewCache view;
  const auto missing = [&](int peer) { return view->peers[peer].presence != Presence::kLive; };
  const auto all_live = [&] {
    return refresh(view) &&
           std::ranges::all_of(view->peers, [](auto& peer) { return peer.presence == Presence::kLive; });
  };
  if (const Nanos limit = resolve(timeout); !wait(limit, all_live)) {
    time_out(limit, view->describe_all(other(role_), missing));
  }
}

void Rank::time_out(Nanos timeout, const std::string& what) const {
  throw Timeout("{} of group '{}' waited {:g} s for {}", rank_name(role_, rank_), group_.name, Seconds(timeout).count(),
                what);
}

}  // namespace afdlink
