// What attention and FFN ranks have in common: their own blocks, their view of the others, and how they wait.
#pragma once

#include "afdlink/base/pool.h"
#include "afdlink/client/attachment.h"
#include "afdlink/client/options.h"

namespace afdlink {

// One caller's copy of the current view.
using ViewCache = std::shared_ptr<const View>;

class Rank {
 public:
  // Returns once the scheduler has granted the rank.
  Rank(const Group& group, Role role, int rank, const RankOptions& options);

  const Group& group() const { return group_; }
  const RoutedLayout& routed() const { return routed_; }
  int rank() const { return rank_; }
  uint64_t incarnation() const { return incarnation_; }
  int peers() const { return group_.ranks(other(role_)); }

  const ControlArea& control() const { return control_; }
  std::byte* payload(uint64_t block) const { return outbox_.data() + block * layout_.block_bytes; }

  bool is_current(const View& view) const { return view.version == attachment_.view_version(); }
  // Returns whether the view has changed.
  bool refresh(ViewCache& view) const {
    if (view && is_current(*view)) return false;
    view = attachment_.view();
    return true;
  }

  // Readers can see the block after this. Refresh the view next, and wake those in it.
  void publish(uint64_t block, const Header& header) const {
    control_.slot(block).publish(header);
    control_.head().publications.fetch_add(1);  // Also the full fence that a Bell needs.
  }

  // Polls `ready` by the waiting policy. Returns false on a timeout, and throws if the rank ends meanwhile.
  template <typename Ready>
  bool wait(Nanos timeout, Ready&& ready) {
    const auto poll = [&] {
      if (ready()) return true;
      if (attachment_.state() == Attachment::State::kEnded) check();
      return false;
    };
    return wait_until(timeout, poll, [&](Nanos limit) {
      if (check_interrupt_) check_interrupt_();
      std::unique_ptr<Sleeper> sleeper = sleepers_.take();
      if (!sleeper) sleeper = std::make_unique<Sleeper>(descriptors_.eventfd.get());
      const bool done = sleeper->sleep(control_.head().sleepers, limit, poll);
      sleepers_.put(std::move(sleeper));
      return done;
    });
  }

  Nanos resolve(TimeLimit timeout) const { return timeout ? to_nanos("timeout", *timeout) : timeout_; }
  static Nanos to_nanos(const char* what, Seconds duration);

  void wake_own_threads() const { own_bell().ring(); }
  void wait_ready(TimeLimit timeout);
  void check() const { attachment_.check(); }
  void close() { attachment_.close(); }
  void check_stage(int stage) const { check_range("stage", stage, 0, group_.stages - 1); }
  // Throws Timeout("<this rank> waited <timeout> for <what>").
  [[noreturn]] void time_out(Nanos timeout, const std::string& what) const;

 private:
  Bell own_bell() const { return {&control_.head().sleepers, descriptors_.eventfd.get()}; }

  const Group group_;
  const Role role_;
  const int rank_;
  const Nanos timeout_;
  const std::function<void()> check_interrupt_;
  const uint64_t incarnation_;
  const RoutedLayout routed_;
  const OutboxLayout layout_;
  const OwnDescriptors descriptors_;
  const ControlArea control_;
  const Mapping outbox_;
  Pool<Sleeper> sleepers_;
  Attachment attachment_;
};

}  // namespace afdlink
