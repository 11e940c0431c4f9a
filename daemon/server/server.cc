#include "afdlink/daemon/server/server.h"

#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>

#include "afdlink/base/random.h"
#include "afdlink/base/socket.h"

namespace afdlink {
namespace {

constexpr Nanos kTick = 50ms;

std::unique_ptr<Transport> open_and_report(const TransportOptions& options) {
  OpenedTransport opened = open_transport(options);
  if (!opened.why_not_verbs.empty()) spdlog::warn("using TCP instead of RDMA: {}", opened.why_not_verbs);
  return std::move(opened.transport);
}

// Empty if the peer is in a process namespace that this one cannot see.
Fd peer_process(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checked(::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a rank's process");
  return Fd(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0)));
}

std::string describe(const Claim& claim) {
  return fmt::format("{} of group '{}'", rank_name(claim.role, claim.rank), claim.group.name);
}

}  // namespace

Server::Server(EventLoop& loop, ServerOptions options)
    : loop_(loop),
      options_(std::move(options)),
      transport_(open_and_report(options_.transport)),
      self_{.name = options_.node,
            .incarnation = random_id(),
            .transport = transport_->name(),
            .cpus = options_.cpus,
            .pid = ::getpid()},
      roster_(options_.node),
      links_(loop, *transport_, self_, options_.transport.host, [this] { reconcile(); }),
      wiring_(*transport_, poller_, links_, options_.node),
      poller_(options_.poller_cpus),
      news_(loop, poller_.news_fd()),
      acceptor_(loop, listen_unix(options_.socket), [this](Fd socket) { accept(std::move(socket)); }),
      ticker_(loop, kTick, [this] { tick(); }) {
  self_.address = links_.address();
  spdlog::info("node '{}' serves ranks on {}, over {}", self_.name, options_.socket, transport_->description());
  watch_news();
  connect_scheduler();
}

Server::~Server() { ::unlink(options_.socket.c_str()); }

// ---- Ranks

void Server::accept(Fd socket) {
  const auto session = sessions_.emplace(sessions_.end());
  session->channel.emplace(
      loop_, std::move(socket),
      [this, session](Message& message, std::vector<Fd>& descriptors) {
        std::visit(Overloaded{[&](const Claim& claim) { attach(session, claim, descriptors); },
                              [&](const StatusQuery&) { session->channel->send(poller_.traffic()); }, kUnexpected},
                   std::as_const(message));
      },
      [this, session](const std::string& reason) { detach(session, reason); });
}

void Server::attach(SessionRef session, const Claim& claim, std::vector<Fd>& descriptors) {
  if (std::ranges::any_of(sessions_, [&](const Session& known) {
        return known.rank && (&known == &*session || known.rank->claim().incarnation == claim.incarnation);
      })) {
    throw InvalidArgument("this connection or incarnation is attached already");
  }
  session->rank = std::make_shared<LocalRank>(claim, std::move(descriptors));
  session->told.resize(claim.group.ranks(other(claim.role)));
  session->process = peer_process(session->channel->socket());
  if (session->process) {
    session->exit_watch.emplace(loop_, session->process.get()).when_readable([this, session] {
      detach(session, "its process exited");
    });
  }
  send_claim(*session);
  reconcile();
}

void Server::detach(SessionRef session, const std::string& reason) {
  const std::shared_ptr<LocalRank> rank = session->rank;
  const bool was_attached = session->attached;
  sessions_.erase(session);
  if (!rank) return;
  if (scheduler_) scheduler_->send(Release{rank->claim().incarnation});
  roster_.mark_lost(rank->claim().incarnation);
  departed_.push_back({rank, now() + Roster::kLinger});
  if (was_attached) spdlog::info("{} left: {}", describe(rank->claim()), reason);
  reconcile();
}

// ---- The scheduler

void Server::connect_scheduler() {
  const auto on_close = [this](const std::string& reason) {
    scheduler_.reset();
    if (std::exchange(scheduler_missed_, true)) return;
    spdlog::info("waiting for the scheduler at {}: {}", options_.scheduler, reason);
    reconcile();
  };
  try {
    scheduler_.emplace(
        loop_, dial_tcp(options_.scheduler), [this](Message& message, auto&) { on_scheduler_message(message); },
        on_close);
  } catch (const Unavailable& error) {
    return on_close(error.what());
  }
  scheduler_->send(self_);
  for (const Session& session : sessions_) send_claim(session);
}

void Server::send_claim(const Session& session) {
  if (!scheduler_ || !session.rank) return;
  Claim claim = session.rank->claim();
  claim.held = claim.held || session.attached;
  scheduler_->send(claim);
}

void Server::on_scheduler_message(Message& message) {
  std::visit(Overloaded{[&](const Cluster& cluster) {
                          if (std::exchange(scheduler_missed_, false)) spdlog::info("reached the scheduler");
                          roster_.update(cluster, now());
                          reconcile();
                        },
                        [&](const Refusal& refusal) { on_refusal(refusal); }, kUnexpected},
             std::as_const(message));
}

void Server::on_refusal(const Refusal& refusal) {
  // Not an Error, which would only close the channel: this ends the loop.
  if (refusal.incarnation == 0) throw std::runtime_error("the scheduler refused this server: " + refusal.reason);
  const auto session = std::ranges::find_if(sessions_, [&](const Session& known) {
    return known.rank && known.rank->claim().incarnation == refusal.incarnation;
  });
  if (session == sessions_.end()) return;
  session->channel->send(refusal);
  detach(session, refusal.reason);
}

// ---- Keeping everyone up to date

void Server::tick() {
  if (!scheduler_) connect_scheduler();
  const Nanos time = now();
  const bool forgot = std::erase_if(departed_, [&](const Departed& departed) { return time >= departed.until; }) != 0;
  const bool expired = roster_.expire(time);
  if (links_.maintain(roster_) || forgot || expired || wiring_.unsettled()) reconcile();
}

void Server::watch_news() {
  news_.when_readable([this] {
    eventfd_t count = 0;
    ::eventfd_read(poller_.news_fd(), &count);
    watch_news();
    reconcile();
  });
}

void Server::reconcile() {
  for (const uint64_t incarnation : wiring_.lost_writers()) roster_.mark_lost(incarnation);
  links_.maintain(roster_);

  LocalRanks granted;
  LocalRanks departed;
  for (const Session& session : sessions_) {
    if (session.rank && roster_.grants(session.rank->claim())) granted.push_back(session.rank);
  }
  for (const Departed& gone : departed_) departed.push_back(gone.rank);
  wiring_.update(roster_, granted, departed);

  for (Session& session : sessions_) {
    if (std::ranges::count(granted, session.rank) != 0) {
      inform(session, granted);
    } else if (session.rank) {
      report_trouble(session,
                     fmt::format("node '{}' is waiting for the scheduler at {}", self_.name, options_.scheduler));
    }
  }

  std::vector<std::string> linked;
  for (const Link* link : links_.all_up()) linked.push_back(link->peer());
  if (std::exchange(self_.links, linked) != linked && scheduler_) scheduler_->send(self_);
}

void Server::inform(Session& session, const LocalRanks& granted) {
  const Claim& claim = session.rank->claim();
  const std::vector<Holder> holders = roster_.holders(claim.group.name, other(claim.role));
  std::string trouble = wiring_.trouble_sending(*session.rank);
  for (int rank = 0; rank < std::ssize(session.told); ++rank) {
    const auto holder = std::ranges::find(holders, rank, &Holder::rank);
    const std::string own = inform_of_peer(session, rank, holder == holders.end() ? nullptr : &*holder, granted);
    if (trouble.empty()) trouble = own;
  }
  report_trouble(session, trouble);
  if (std::exchange(session.attached, true)) return;
  session.channel->send(Attached{}, {poller_.control_fd(), poller_.eventfd()});
  spdlog::info("{} attached", describe(claim));
}

// Returns what keeps that peer out of reach, if anything.
std::string Server::inform_of_peer(Session& session, int rank, const Holder* holder, const LocalRanks& granted) {
  const auto tell = [&](Place place, uint64_t memory, std::initializer_list<int> descriptors) {
    const Told news(std::in_place, holder == nullptr ? 0 : holder->incarnation, memory);
    Told& told = session.told[rank];
    // A peer that is out of reach for now keeps the memory that it had.
    if (told == news || (place == Place::kNowhere && told && told->first == news->first)) return;
    session.channel->send(Peer{rank, news->first, place, holder == nullptr ? "" : holder->node}, descriptors);
    told = news;
  };

  Wiring::Source source;
  if (holder != nullptr && holder->node != self_.name) source = wiring_.source(*session.rank, *holder);
  const auto local = std::ranges::find_if(
      granted, [&](const auto& peer) { return holder != nullptr && peer->claim().incarnation == holder->incarnation; });
  if (local != granted.end()) {
    tell(Place::kLocal, holder->incarnation, {(*local)->control_fd(), (*local)->outbox_fd(), (*local)->eventfd()});
  } else if (source.mirror != nullptr) {
    tell(Place::kMirror, source.mirror->id(), {source.mirror->control_fd(), source.mirror->outbox_fd()});
  } else {
    tell(Place::kNowhere, 0, {});
  }
  return source.trouble;
}

void Server::report_trouble(Session& session, const std::string& trouble) {
  if (std::exchange(session.trouble, trouble) != trouble) session.channel->send(Trouble{trouble});
}

}  // namespace afdlink
