#include "afdlink/daemon/server/monitor/waits.h"

#include "afdlink/base/bits.h"

namespace afdlink {

std::vector<AwaitedRequest> waits_of(const LocalRank& attention, const LocalRanks& attached, const Roster& roster,
                                     const Wiring& wiring) {
  const Claim& claim = attention.claim();
  std::map<int, HeaderFields> open;  // By stage. Their `ranks` are struck off as replies are found.
  Header header;
  for (int stage = 0; stage < claim.group.stages; ++stage) {
    const HeaderSlot& slot = attention.control().slot(stage);
    if (slot.read(header) != 0 && header.kind != Kind::kNone && !slot.is_closed(header.sequence)) open[stage] = header;
  }
  if (open.empty()) return {};

  const auto strike_off = [&](int ffn, const ControlArea& replies, uint64_t first) {
    for (auto& [stage, request] : open) {
      if (replies.slot(first + stage).read(header) == 0 || ticket(header) != ticket(request)) continue;
      request.ranks &= ~(bit(ffn) | header.ranks);  // A member of a reduce group answers for others.
    }
  };
  for (const Holder& ffn : roster.holders(claim.group.name, Role::kFfn)) {
    if (roster.reads_in_place(claim.memory, ffn)) {
      const auto writer = find_rank(attached, ffn.incarnation);
      const uint64_t first = first_block(claim.group, Role::kFfn, claim.rank);
      if (writer && first + claim.group.stages <= writer->layout().blocks)
        strike_off(ffn.rank, writer->control(), first);
    } else if (const Mirror* mirror = wiring.source(attention, ffn.node, ffn.incarnation).mirror) {
      strike_off(ffn.rank, mirror->control(), 0);
    }
  }

  std::vector<AwaitedRequest> waits;
  for (const auto& [stage, request] : open) {
    AwaitedRequest wait{stage, request.layer, ticket(request)};
    for (const int ffn : SetBits(request.ranks & low_bits(claim.group.ffn_ranks))) wait.awaited.push_back(ffn);
    // A request that has been finished meanwhile may have had its replies overwritten.
    const bool current = attention.control().slot(stage).sequence() == request.sequence;
    if (current && !wait.awaited.empty()) waits.push_back(std::move(wait));
  }
  return waits;
}

}  // namespace afdlink
