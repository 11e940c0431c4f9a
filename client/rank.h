// What attention and FFN ranks have in common: their own blocks, their view of the others, and how they wait.
#pragma once

#include "afdlink/client/background.h"
#include "afdlink/client/options.h"

namespace afdlink {

// One caller's copy of the current view.
using ViewCache = std::shared_ptr<const View>;

std::string socket_of(const RankOptions& options);

class Rank {
 public:
  // Returns once the scheduler has granted the rank.
  Rank(const Group& group, Role role, int rank, const RankOptions& options, Accelerator* accelerator = nullptr);

  const Group& group() const { return group_; }
  const RoutedLayout& routed() const { return routed_; }
  const ReduceGroups& reduce_groups() const { return reduce_groups_; }
  bool has_reduce_groups() const { return group_.moe && !group_.moe->reduce_groups.empty(); }
  int rank() const { return rank_; }
  uint64_t incarnation() const { return incarnation_; }
  size_t local_experts() const { return role_ == Role::kFfn && group_.moe ? group_.moe->placement[rank_].size() : 0; }
  Role role() const { return role_; }
  bool on_gpu() const { return !host_memory_; }
  int peers() const { return group_.ranks(other(role_)); }

  const ControlArea& control() const { return memory_.control; }
  // For a GPU rank, an address on its device.
  std::byte* payload(uint64_t block) const { return memory_.payloads + block * layout_.block_bytes; }

  bool is_current(const View& view) const { return view.version == attachment_.view_version(); }
  // Returns whether the view has changed.
  bool refresh(ViewCache& view) const {
    if (view && is_current(*view)) return false;
    view = attachment_.view();
    return true;
  }

  // Readers can see the block after this. Refresh the view next, and wake those in it.
  void publish(uint64_t block, const Header& header) const {
    control().slot(block).publish(header);
    control().head().publications.fetch_add(1);  // Also the full fence that a Bell needs.
  }

  // Polls `ready` by the waiting policy. Returns false on a timeout, and throws if the rank ends meanwhile.
  template <typename Ready>
  bool wait(Nanos timeout, Ready&& ready) {
    const auto poll = [&] {
      if (ready()) return true;
      if (attachment_.ended()) check();
      return false;
    };
    return wait_until(timeout, poll, [&](Nanos limit) {
      if (check_interrupt_) check_interrupt_();
      return bell().sleep(std::min(limit, attachment_.longest_sleep()), poll);
    });
  }

  // The same for what a GPU does, which rings no bell. It has no timeout, since each wait on the GPU has its own.
  void wait_for_gpu(const std::function<bool()>& ready);

  Nanos resolve(TimeLimit timeout) const { return timeout ? to_nanos("timeout", *timeout) : timeout_; }
  static Nanos to_nanos(const char* what, Seconds duration);

  void wake_own_threads() const { bell().ring(); }
  void wait_ready(TimeLimit timeout);
  void check() const { attachment_.check(); }
  void close() { background_->close(); }
  bool refused() const { return attachment_.state() == Attachment::State::kRefused; }
  Dependence& dependence(int stage) const { return control().head().dependences[stage]; }
  void check_stage(int stage) const { check_range("stage", stage, 0, group_.stages - 1); }
  // Throws Timeout("<this rank> waited <timeout> for <what>").
  [[noreturn]] void time_out(Nanos timeout, const std::string& what) const;

 private:
  Bell& bell() const { return control().head().bell; }

  const Group group_;
  const Role role_;
  const int rank_;
  const Nanos timeout_;
  const std::function<void()> check_interrupt_;
  const uint64_t incarnation_;
  const RoutedLayout routed_;
  const ReduceGroups reduce_groups_;
  const OutboxLayout layout_;
  const std::unique_ptr<const OwnMemory> host_memory_;
  const OwnMemory& memory_;
  const std::unique_ptr<Background, Background::Deleter> background_;
  Attachment& attachment_;
};

}  // namespace afdlink
