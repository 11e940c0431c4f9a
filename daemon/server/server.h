// A node's server. This is its control thread: the Unix socket, the scheduler, and telling each rank where its peers
// are.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "afdlink/daemon/server/wiring.h"

namespace afdlink {

struct ServerOptions {
  std::string scheduler;
  std::string node;
  std::string socket;
  TransportOptions transport;
  std::string cpus;  // For `status`.
  std::vector<int> poller_cpus;
};

class Server {
 public:
  // `loop.run()` throws if the scheduler refuses this server.
  Server(EventLoop& loop, ServerOptions options);
  ~Server();

 private:
  // What a rank was last told of a peer: its incarnation, and what identifies the memory that came with it.
  using Told = std::optional<std::pair<uint64_t, uint64_t>>;

  struct Session {
    std::optional<Channel> channel;
    Fd process;  // A pidfd: children that the rank has forked keep its socket open after it dies.
    std::optional<Watch> exit_watch;
    std::shared_ptr<LocalRank> rank;
    bool attached = false;
    std::vector<Told> told;
    std::optional<std::string> trouble;
  };
  using SessionRef = std::list<Session>::iterator;

  struct Departed {
    std::shared_ptr<LocalRank> rank;
    Nanos until;
  };

  void accept(Fd socket);
  void attach(SessionRef session, const Claim& claim, std::vector<Fd>& descriptors);
  void detach(SessionRef session, const std::string& reason);

  void connect_scheduler();
  void on_scheduler_message(Message& message);
  void on_refusal(const Refusal& refusal);
  void send_claim(const Session& session);

  void tick();
  void watch_news();
  void reconcile();
  void inform(Session& session, const LocalRanks& granted);
  std::string inform_of_peer(Session& session, int rank, const Holder* holder, const LocalRanks& granted);
  static void report_trouble(Session& session, const std::string& trouble);

  EventLoop& loop_;
  const ServerOptions options_;
  const std::unique_ptr<Transport> transport_;
  Node self_;
  Roster roster_;
  std::list<Session> sessions_;
  std::vector<Departed> departed_;
  Links links_;
  Wiring wiring_;
  Poller poller_;  // Stops ahead of everything that it uses.
  Watch news_;
  std::optional<Channel> scheduler_;
  bool scheduler_missed_ = false;
  Acceptor acceptor_;
  Ticker ticker_;
};

}  // namespace afdlink
