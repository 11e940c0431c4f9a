// The control side of a node's server. Every event ends in `reconcile`, which works out afresh what should exist.
#pragma once

#include <string>
#include <vector>

#include "afdlink/daemon/server/briefing.h"
#include "afdlink/daemon/server/monitor/monitor.h"
#include "afdlink/daemon/server/scheduler_client.h"
#include "afdlink/proto/sessions.h"

namespace afdlink {

struct ServerOptions {
  std::string scheduler;
  std::string node;
  std::string socket;
  std::string listen;  // For links.
  std::string cpus;    // For `status`.
  uint64_t memory_per_user = UINT64_MAX;
  std::string advertise;  // The host that other servers dial, if it is another.
};

class Server {
 public:
  // One of its ticks throws if the scheduler keeps refusing this server.
  // The transports are in order of preference.
  Server(Network& network, std::vector<Transport*> transports, Poller& poller, ServerOptions options);
  ~Server();

  // For Prometheus.
  SeriesList series() const;

 private:
  struct Session : SessionBase {
    bool introduced() const { return rank != nullptr; }

    std::shared_ptr<LocalRank> rank;
    Fd doorbell;  // The rank's own eventfd for waking the poller.
    bool attached = false;
    Briefing briefing;
    std::vector<uint64_t> cleared;
    std::optional<Report> reported;
    uint64_t drain = 0;
  };
  struct Departed {
    std::shared_ptr<LocalRank> rank;
    Nanos until;
  };

  void handle(Session& session, const Message& message, std::vector<Fd>& descriptors);
  void attach(Session& session, Claim claim, std::vector<Fd>& descriptors);
  void check_memory(const Claim& claim);
  void detach(Session& session, const std::string& reason);
  void send_claim(Session& session);
  void send_report(Session& session);
  void on_rank_refused(const Refusal& refusal);

  void serve_tool(const Message& message, std::unique_ptr<Channel>& channel);
  Traffic traffic() const;

  void describe_self();
  void tick();
  void reconcile();

  const Network& network_;
  const std::vector<Transport*> transports_;
  Poller& poller_;
  const ServerOptions options_;
  Node self_;
  Nanos time_{};  // Counts ticks, so it stands still while this process does.
  Roster roster_;
  Sessions<Session> sessions_;
  std::vector<Departed> departed_;
  uint64_t attaches_ = 0;
  uint64_t departures_ = 0;
  uint64_t silences_ = 0;
  Monitor monitor_;
  Links links_;
  Wiring wiring_;
  SchedulerClient scheduler_;
  Network::Listener listener_;
  Subscription news_;
  Subscription ticker_;
};

}  // namespace afdlink
