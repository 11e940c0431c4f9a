// Sets a VerbsConnection up. Both ends pair their rails alike, and connect each on a thread of its own, since that may
// block. The offering end then shows its token on every lane, which tells both ends which lanes work.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "afdlink/base/bits.h"
#include "afdlink/base/random.h"
#include "afdlink/base/socket.h"
#include "afdlink/transport/verbs/connection.h"

namespace afdlink {
namespace {

constexpr Nanos kTokenTimeout = 2s;  // A dead path fails sooner, unless its driver loses the request.

struct PeerAddress {
  uint64_t token = 0;
  uint32_t first_psn = 0;
  std::vector<RailAddress> rails;
};

PeerAddress parse(const std::string& text) {
  std::istringstream fields(text);
  const auto next = [&](uint64_t most) {
    uint64_t value = 0;
    if (!(fields >> value) || value > most) throw InvalidArgument("the peer's verbs address is malformed");
    return value;
  };
  PeerAddress peer{next(UINT64_MAX), static_cast<uint32_t>(next(0xffffff))};
  peer.rails.resize(next(kMaxRails));
  for (RailAddress& rail : peer.rails) {
    rail.lid = next(UINT16_MAX);
    rail.mtu = static_cast<int>(next(IBV_MTU_4096));
    rail.queue_pairs.resize(next(kMaxQueuePairs));
    for (uint32_t& number : rail.queue_pairs) number = next(0xffffff);
    rail.gids.resize(next(kMaxGids));
    for (Gid& gid : rail.gids) {
      gid.type = static_cast<Gid::Type>(next(static_cast<int>(Gid::Type::kRoceV2)));
      gid.subnet_bits = static_cast<int>(next(128));
      for (uint8_t& byte : gid.bytes) byte = next(UINT8_MAX);
    }
  }
  return peer;
}

std::vector<std::vector<Gid>> gids_of(const std::vector<RailAddress>& rails) {
  std::vector<std::vector<Gid>> gids(rails.size());
  std::ranges::transform(rails, gids.begin(), &RailAddress::gids);
  return gids;
}

[[noreturn]] void throw_unreachable(std::vector<std::string> troubles) {
  std::erase(troubles, "");
  throw Unavailable("no RDMA rail reaches the peer: {}", fmt::join(troubles, "; "));
}

}  // namespace

VerbsConnection::VerbsConnection(const Ports& ports, const VerbsOptions& options, RailMask rails,
                                 std::vector<std::string> troubles)
    : ports_(ports),
      options_(options),
      allowed_(rails),
      troubles_(std::move(troubles)),
      token_(random_id()),
      first_psn_(random_id() & 0xffffff),
      epoll_(checked(::epoll_create1(EPOLL_CLOEXEC), "create an epoll instance")),
      arrivals_(std::bit_ceil((ports.size() + 1) * kMaxWrites)) {
  if (rails == 0) throw_unreachable(troubles_);
  // A rail that takes no part still lists its GIDs, so that the others are paired as they would be with it.
  for (const auto& port : ports)
    addresses_.push_back({port->attributes().lid, port->attributes().active_mtu, port->info().gids});
}

void VerbsConnection::open_rail(int rail) {
  const Port& port = *ports_[rail];
  const int lanes = options_.queue_pairs != 0 ? options_.queue_pairs : port.info().bonded_ports;
  queues_[rail] = std::make_unique<RailQueues>(port, std::min(lanes, kMaxQueuePairs));
  addresses_[rail].queue_pairs = queues_[rail]->queue_pair_numbers();
  longest_message_ = std::min<uint64_t>(longest_message_, port.attributes().max_msg_sz);
  epoll_event event{.events = EPOLLIN};
  checked(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, queues_[rail]->wake_fd(), &event), "watch a completion channel");
}

void VerbsConnection::close_rail(int rail, std::string trouble) {
  troubles_[rail] = std::move(trouble);
  addresses_[rail].queue_pairs.clear();
  queues_[rail].reset();
}

std::string VerbsConnection::address() const {
  std::string text = fmt::format("{} {} {}", token_, first_psn_, addresses_.size());
  for (const RailAddress& rail : addresses_) {
    text += fmt::format(" {} {} {} {} {}", rail.lid, rail.mtu, rail.queue_pairs.size(),
                        fmt::join(rail.queue_pairs, " "), rail.gids.size());
    for (const Gid& gid : rail.gids) {
      text += fmt::format(" {} {} {}", static_cast<int>(gid.type), gid.subnet_bits, fmt::join(gid.bytes, " "));
    }
  }
  return text;
}

void VerbsConnection::offer() {
  for (const int rail : SetBits(allowed_)) open_rail(rail);
}

void VerbsConnection::answer(const std::string& offer) { start(plan(offer, 1), false); }
void VerbsConnection::confirm(const std::string& answer) { start(plan(answer, 0), true); }

std::vector<VerbsConnection::Plan> VerbsConnection::plan(const std::string& peer_address, int side) {
  const PeerAddress peer = parse(peer_address);
  if (side == 1) std::tie(token_, first_psn_) = std::tie(peer.token, peer.first_psn);
  const auto own = gids_of(addresses_);
  const auto theirs = gids_of(peer.rails);
  std::vector<Plan> plans;
  for (const RailPair& pair : side == 0 ? pair_rails(own, theirs) : pair_rails(theirs, own)) {
    const int rail = pair.rail[side];
    const RailAddress& here = addresses_[rail];
    const RailAddress& there = peer.rails[pair.rail[1 - side]];
    if ((allowed_ & bit(rail)) == 0 || there.queue_pairs.empty()) continue;
    if (side == 1) open_rail(rail);
    peer_rails_[rail] = pair.rail[1 - side];
    const Gid& from = here.gids[pair.gid[side]];
    plans.push_back({rail, route_to(rail, from, there, there.gids[pair.gid[1 - side]]),
                     route_to(rail, from, here, from), there.queue_pairs});
    plans.back().peers.resize(std::min(here.queue_pairs.size(), there.queue_pairs.size()));
  }
  for (const int rail : SetBits(allowed_)) {
    if (std::ranges::count(plans, rail, &Plan::rail) != 0) continue;
    close_rail(rail,
               fmt::format("{} ({}) has no counterpart on the other node", ports_[rail]->name(), own[rail][0].text()));
  }
  return plans;
}

Route VerbsConnection::route_to(int rail, const Gid& from, const RailAddress& peer, const Gid& to) const {
  const Port& port = queues_[rail]->port();
  const bool by_gid = !port.info().infiniband || (port.attributes().flags & IBV_QPF_GRH_REQUIRED) != 0;
  return {.path = {.grh = {.dgid = std::bit_cast<ibv_gid>(to.bytes),
                           .sgid_index = static_cast<uint8_t>(from.index),
                           .hop_limit = 255,
                           .traffic_class = static_cast<uint8_t>(options_.traffic_class)},
                   .dlid = peer.lid,
                   .sl = static_cast<uint8_t>(options_.service_level),
                   .is_global = by_gid,
                   .port_num = port.number()},
          .mtu = static_cast<ibv_mtu>(std::min(addresses_[rail].mtu, peer.mtu)),
          .first_psn = first_psn_};
}

void VerbsConnection::start(std::vector<Plan> plans, bool show_token) {
  for (Plan& one : plans) {
    const int rail = one.rail;
    connecting_.emplace_back(
        rail, std::async(std::launch::async, &VerbsConnection::connect, this, std::move(one), show_token));
  }
}

VerbsConnection::LaneMask VerbsConnection::connect(const Plan& plan, bool show_token) {
  const RailQueues& queues = *queues_[plan.rail];
  const int lanes = static_cast<int>(plan.peers.size());
  for (int index = 0; index < lanes; ++index) queues.connect(index, plan.route, plan.peers[index]);
  queues.connect_loopback(plan.loopback);
  return show_token ? show_token_on(plan.rail, lanes) : 0;
}

VerbsConnection::LaneMask VerbsConnection::show_token_on(int rail, int lanes) {
  RailQueues& queues = *queues_[rail];
  std::memcpy(queues.scratch(), &token_, sizeof token_);
  // Padded to a whole packet, which a switch with a smaller MTU would drop as it would the data.
  ibv_sge source = queues.element(queues.scratch(), RailQueues::kScratchBytes);
  uint64_t pending = 0;
  for (int index = 0; index < lanes; ++index) {
    ibv_send_wr request{.wr_id = static_cast<uint64_t>(index),
                        .sg_list = &source,
                        .num_sge = 1,
                        .opcode = IBV_WR_SEND,
                        .send_flags = IBV_SEND_SIGNALED};
    ibv_send_wr* refused = nullptr;
    if (ibv_post_send(queues.queue_pair(index), &request, &refused) == 0) pending |= bit(index);
  }

  LaneMask proven = 0;
  const char* cause = "nothing came back";
  for (const Nanos deadline = now() + kTokenTimeout; pending != 0 && now() < deadline && !abandoned_.load();) {
    queues.arm();
    ibv_wc completion{};
    if (ibv_poll_cq(queues.completions(), 1, &completion) <= 0) {
      await_fd(queues.wake_fd(), POLLIN, 10ms);
      continue;
    }
    const int index = static_cast<int>(completion.wr_id % kMaxQueuePairs);
    pending &= ~bit(index);
    if (completion.status == IBV_WC_SUCCESS) {
      proven |= bit(rail * kMaxQueuePairs + index);
    } else {
      cause = ibv_wc_status_str(completion.status);
    }
  }
  // A request that is still out could complete at any time, so its whole rail is given up.
  if (proven == 0 || pending != 0)
    throw Unavailable("{} sent a full-sized packet in vain: {}", queues.port().name(), cause);
  return proven;
}

bool VerbsConnection::ready() {
  const auto busy = [](const auto& entry) { return entry.second.wait_for(0s) != std::future_status::ready; };
  if (std::ranges::any_of(connecting_, busy)) return false;
  for (auto& [rail, outcome] : std::exchange(connecting_, {})) {
    try {
      proven_ |= outcome.get();
      connected_ |= bit(rail);
    } catch (const Unavailable& error) {
      close_rail(rail, error.what());
    }
  }
  if (connected_ == 0) throw_unreachable(troubles_);
  return true;
}

}  // namespace afdlink
