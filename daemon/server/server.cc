#include "afdlink/daemon/server/server.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "afdlink/base/random.h"
#include "afdlink/daemon/server/monitor/waits.h"
#include "afdlink/daemon/server/probe.h"

namespace afdlink {
namespace {

std::string describe(const Claim& claim) {
  return fmt::format("{} of group '{}'", rank_name(claim.role, claim.rank), claim.group.name);
}

}  // namespace

Server::Server(Network& network, std::vector<Transport*> transports, Poller& poller, ServerOptions options)
    : network_(network),
      transports_(std::move(transports)),
      poller_(poller),
      options_(std::move(options)),
      self_{.name = options_.node,
            .incarnation = random_id(),
            .transport = transports_.at(0)->name(),
            .cpus = options_.cpus,
            .pid = ::getpid()},
      roster_(options_.node),
      sessions_(
          [this](Session& session, const Message& message, std::vector<Fd>& fds) { handle(session, message, fds); },
          [this](Session& session, const std::string& reason) { detach(session, reason); }),
      // Offers come by the hundred, and one `reconcile` does for all that have been read by then.
      links_(
          network, transports_, poller.count(), self_, options_.listen, [&poller] { signal_eventfd(poller.news_fd()); },
          [this](const Message& message, std::unique_ptr<Channel>& channel) { serve_tool(message, channel); }),
      wiring_(poller, links_, roster_),
      scheduler_(network, options_.scheduler,
                 {.on_connect =
                      [this] {
                        scheduler_.send(self_);
                        for (Session& session : sessions_) send_claim(session);
                      },
                  .on_cluster =
                      [this](const Cluster& cluster) {
                        roster_.update(cluster, time_);
                        reconcile();
                      },
                  .on_rank_refused = [this](const Refusal& refusal) { on_rank_refused(refusal); }}),
      listener_(network.listen(Network::Scope::kNode, options_.socket,
                               [this](auto channel) { sessions_.accept(std::move(channel)); })),
      news_(network.when_signalled(poller.news_fd(), [this] { reconcile(); })),
      ticker_(network.every(kTick, [this] { tick(); })) {
  self_.address = options_.advertise.empty()
                      ? links_.address()
                      : HostPort{options_.advertise, HostPort::parse(links_.address()).port}.text();
  describe_self();
  spdlog::info("node '{}' serves ranks on {}, and links on {}", self_.name, options_.socket, self_.address);
  for (const RailState& rail : self_.rails) spdlog::info("{} can use {}", rail.transport, rail.name);
  scheduler_.connect();
}

Server::~Server() { poller_.install({}); }

// ---- Ranks

void Server::handle(Session& session, const Message& message, std::vector<Fd>& descriptors) {
  std::visit(Overloaded{[&](const Claim& claim) { attach(session, claim, descriptors); },
                        [&](const Heartbeat& heartbeat) {
                          check_range("the number of cleared drains", std::ssize(heartbeat.cleared), 0, kMaxFfnRanks);
                          session.cleared = heartbeat.cleared;
                        },
                        [&](const Probe& probe) {
                          check_range("the number of a probe's descriptors", std::ssize(descriptors), 1, 1);
                          probe_device(*transports_[0], descriptors[0].get(), {probe.pci});
                          session.channel->send(probe);
                        },
                        [&](const MirrorMemory&) {
                          if (!session.rank) throw InvalidArgument("only a rank can supply memory");
                          session.rank->supply_mirror_memory(descriptors);
                          reconcile();
                        },
                        [&](const StatusQuery&) { session.channel->send(traffic()); }, kUnexpected},
             message);
}

void Server::attach(Session& session, Claim claim, std::vector<Fd>& descriptors) {
  if (claim.for_user.value_or(session.user) != session.user && !session.rank) {
    if (!is_operator(session.user)) throw Unavailable("only the server's own user may attach a rank for another");
    session.user = claim.for_user.value_or(0);
  }
  // Peers find a rank's memory by its incarnation, so nobody may borrow one.
  const auto same = [&](const auto& known) {
    return known.rank && known.rank->claim().incarnation == claim.incarnation;
  };
  if (session.rank || std::ranges::any_of(sessions_, same) || roster_.lists_as_another(claim, session.user)) {
    throw InvalidArgument("this connection or incarnation is attached already");
  }
  // Also while the scheduler is restarting, and has forgotten.
  for (const GroupState& group : roster_.cluster().groups) {
    if (group.name != claim.group.name || group.user == session.user) continue;
    throw Unavailable("group '{}' belongs to user {}", group.name, group.user);
  }
  claim.user = session.user;
  claim.drain = 0;
  claim.group = resolved(std::move(claim.group));
  check_memory(claim);
  auto rank = std::make_shared<LocalRank>(std::move(claim), std::move(descriptors), session.channel->peer_cpus());
  session.doorbell = poller_.add_doorbell();
  session.rank = std::move(rank);
  send_claim(session);
  reconcile();
}

void Server::check_memory(const Claim& claim) {
  uint64_t bytes = node_bytes(claim.group, claim.role);
  for (const Session& known : sessions_) {
    if (known.rank && known.user == claim.user)
      bytes += node_bytes(known.rank->claim().group, known.rank->claim().role);
  }
  if (bytes <= options_.memory_per_user) return;
  throw Unavailable("user {}'s ranks and their mirrors could take {} bytes on node '{}', and --memory-per-user is {}",
                    claim.user, bytes, self_.name, options_.memory_per_user);
}

void Server::detach(Session& session, const std::string& reason) {
  if (!session.rank) return;
  const Claim& claim = session.rank->claim();
  poller_.remove_doorbell(session.doorbell);
  scheduler_.send(Release{claim.incarnation});
  if (!session.attached) return;
  ++departures_;
  monitor_.forget(*session.rank, now());
  spdlog::info("{} left: {}", describe(claim), reason);
  if (!claim.memory.on_device()) roster_.mark_lost(claim.incarnation);  // Or else its mirrors here hear of it in turn.
  departed_.push_back({session.rank, time_ + Roster::kLinger});
  reconcile();
}

// ---- The scheduler

void Server::send_claim(Session& session) {
  if (!session.rank) return;
  Claim claim = session.rank->claim();
  claim.held = claim.held || session.attached;
  claim.drain = session.drain;
  scheduler_.send(claim);
  session.reported.reset();
}

void Server::send_report(Session& session) {
  const Report report{session.rank->claim().incarnation, session.rank->silent, session.cleared};
  if (std::exchange(session.reported, report) != report) scheduler_.send(report);
}

void Server::on_rank_refused(const Refusal& refusal) {
  const auto session = std::ranges::find_if(sessions_, [&](const Session& known) {
    return known.rank && known.rank->claim().incarnation == refusal.incarnation;
  });
  if (session != sessions_.end()) sessions_.refuse(*session, refusal);
}

// ---- Being watched

void Server::serve_tool(const Message& message, std::unique_ptr<Channel>& channel) {
  const auto send_readings = [&](const ReadingsQuery&) {
    LocalRanks attached;
    for (const Session& session : sessions_) {
      if (session.attached) attached.push_back(session.rank);
    }
    channel->send(
        monitor_.readings(now(), [&](const LocalRank& rank) { return waits_of(rank, attached, roster_, wiring_); }));
  };
  std::visit(
      Overloaded{send_readings, [&](const TraceQuery& query) { monitor_.record(query, channel, now()); }, kUnexpected},
      message);
}

SeriesList Server::series() const {
  SeriesList series;
  series.gauge("scheduler_connected", "Whether this server is in touch with the scheduler", {}, scheduler_.connected());
  series.counter("scheduler_dials_total", "Attempts to reach the scheduler, retries included", {}, scheduler_.dials());
  series.counter("rank_attaches_total", "Ranks that have attached", {}, attaches_);
  series.counter("rank_losses_total", "Ranks that have closed, died or been replaced", {}, departures_);
  series.counter("rank_silences_total", "Times that a rank has fallen silent", {}, silences_);
  for (const auto& [scope, name] : {std::pair{Network::Scope::kNode, "node"}, {Network::Scope::kCluster, "cluster"}}) {
    series.counter("refusals_total", "Callers and requests that were turned away", {{"from", name}},
                   network_.refusals(scope));
  }
  uint64_t strangers = 0;
  for (const Transport* transport : transports_) strangers += transport->refusals();
  series.counter("refusals_total", "Callers and requests that were turned away", {{"from", "data"}}, strangers);
  links_.add_series(series);
  const Traffic sent = traffic();
  series.counter("link_sent_bytes_total", "Payload written to links", {}, sent.bytes);
  series.counter("link_transfers_total", "Blocks written to links", {}, sent.transfers);
  series.counter("link_deferrals_total", "Blocks that had to wait for room on a link", {}, sent.deferrals);
  series.counter("memory_retries_total", "Failures to make a mirror or to register an outbox", {}, wiring_.retries());
  for (const RailTraffic& rail : sent.rails)
    series.counter("rail_sent_bytes_total", "Bytes written to an RDMA port", {{"rail", rail.name}}, rail.bytes);
  for (const RailState& rail : self_.rails) {
    series.gauge("rail_up", "Whether a rail can carry traffic", {{"transport", rail.transport}, {"rail", rail.name}},
                 rail.trouble.empty());
  }
  for (const LinkState& link : self_.links) {
    series.gauge("link_rails", "The rails of a link that is up", {{"peer", link.node}, {"transport", link.transport}},
                 link.rails.size());
  }
  monitor_.add_series(series);
  return series;
}

Traffic Server::traffic() const {
  Traffic traffic = poller_.traffic();
  for (const Rail& rail : transports_[0]->rails()) {
    traffic.rails.push_back({rail.name, rail.bytes, rail.work_requests, rail.doorbells, rail.flushes});
  }
  return traffic;
}

// ---- Keeping everyone up to date

void Server::describe_self() {
  const Node before = self_;
  self_.links.clear();
  for (const Link* link : links_.all_up()) {
    if (!link->peer().empty()) self_.links.push_back(link->state());
  }
  self_.rails.clear();
  for (const Transport* transport : transports_) {
    for (const Rail& rail : transport->rails()) self_.rails.push_back({transport->name(), rail.name, rail.trouble});
  }
  if (self_ != before) scheduler_.send(self_);
}

void Server::tick() {
  time_ += kTick;
  const Nanos silence = roster_.cluster().silence_ms * 1ms;
  scheduler_.tick(silence);
  sessions_.tick();
  monitor_.tick(now());

  for (Transport* transport : transports_) transport->maintain();
  if (time_ / kTick % kTicksPerHeartbeat == 0) describe_self();
  bool changed = links_.tick(roster_.cluster());
  for (Session& session : sessions_) {
    if (!session.attached) continue;
    if (const bool silent = session.quiet >= silence; std::exchange(session.rank->silent, silent) != silent) {
      spdlog::warn("{} {}", describe(session.rank->claim()), silent ? "is silent" : "is back");
      silences_ += silent ? 1 : 0;
      changed = true;
    }
    send_report(session);
  }
  changed = std::erase_if(departed_, [&](const Departed& departed) { return time_ >= departed.until; }) != 0 || changed;
  changed = roster_.expire(time_) || changed;
  if (links_.maintain(roster_) || changed || wiring_.unsettled()) reconcile();
}

void Server::reconcile() {
  for (const uint64_t incarnation : wiring_.lost_writers()) roster_.mark_lost(incarnation);
  LocalRanks granted;
  LocalRanks departed;
  for (Session& session : sessions_) {
    if (const Holder* holder = session.rank ? roster_.grant_of(session.rank->claim()) : nullptr) {
      granted.push_back(session.rank);
      session.drain = holder->drain;
    }
  }
  for (const Departed& gone : departed_) departed.push_back(gone.rank);

  // Ranks hear of a change only once every connection that it has condemned is destroyed.
  links_.maintain(roster_);
  do {
    wiring_.update(granted, departed);
  } while (links_.maintain(roster_));

  for (Session& session : sessions_) {
    if (std::ranges::count(granted, session.rank) != 0) {
      session.briefing.update(*session.channel, *session.rank, {roster_, wiring_, links_, granted, departed});
      if (std::exchange(session.attached, true)) continue;
      ++attaches_;
      monitor_.watch(session.rank, now());
      session.channel->send(Attached{}, {poller_.control_fd(), session.doorbell.get()});
      spdlog::info("{} attached", describe(session.rank->claim()));
    } else if (session.rank) {
      session.briefing.report_trouble(*session.channel, fmt::format("node '{}' is waiting for the scheduler at {}",
                                                                    self_.name, options_.scheduler));
    }
  }

  describe_self();
}

}  // namespace afdlink
