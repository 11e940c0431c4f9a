// Every control message. They describe state rather than events, so a peer that reconnects is simply told again.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "afdlink/base/error.h"
#include "afdlink/proto/group.h"

namespace afdlink {

// ---- Anywhere

// With an incarnation it refuses that rank; without, the connection.
struct Refusal {
  ErrorCode code = ErrorCode::kUnavailable;
  std::string reason;
  uint64_t incarnation = 0;
};

// The scheduler answers with Cluster, a server with Traffic.
struct StatusQuery {};

// ---- Rank and server

// A rank sends it with its control area, its outbox and its eventfd. The server passes it on to the scheduler.
struct Claim {
  Group group;
  Role role = Role::kAttention;
  int rank = 0;
  uint64_t incarnation = 0;
  bool held = false;  // It has been granted before: a daemon restarted.
};

// The claim is granted. Comes with the server's control area and eventfd, after a Peer for each rank of the other role.
struct Attached {};

enum class Place : uint8_t {
  kNowhere,  // Vacant, or not reachable yet.
  kLocal,    // Comes with its control area, outbox and eventfd.
  kMirror,   // Comes with the mirror's control area and outbox.
};

struct Peer {
  int rank = 0;
  uint64_t incarnation = 0;  // Zero if nobody holds the rank.
  Place place = Place::kNowhere;
  std::string node;
};

// What keeps this rank's exchanges from moving, for its error messages. Empty when nothing does.
struct Trouble {
  std::string text;
};

// What a server has written to its links since it started.
struct Traffic {
  uint64_t transfers = 0;
  uint64_t ranges = 0;
  uint64_t bytes = 0;
};

// ---- Server and scheduler

// A server's first message, sent again when it changes.
struct Node {
  std::string name;
  uint64_t incarnation = 0;
  std::string address;  // Where it accepts links.
  std::string transport;
  std::string cpus;  // Empty if it has claimed none.
  int pid = 0;
  std::vector<std::string> links;
  bool connected = true;  // Set by the scheduler.

  bool operator==(const Node&) const = default;
};

struct Release {
  uint64_t incarnation = 0;
};

struct Holder {
  Role role = Role::kAttention;
  int rank = 0;
  uint64_t incarnation = 0;
  std::string node;

  bool operator==(const Holder&) const = default;
};

struct GroupState {
  std::string name;
  int attention_ranks = 0;
  int ffn_ranks = 0;
  std::vector<Holder> holders;

  bool operator==(const GroupState&) const = default;
};

// All that the scheduler knows. A claim is granted by appearing here.
struct Cluster {
  std::string scheduler_cpus;
  std::vector<Node> nodes;
  std::vector<GroupState> groups;

  bool operator==(const Cluster&) const = default;
};

// ---- Server and server

// The dialler sends the first, and the other side answers with its own.
struct LinkHello {
  std::string node;
  uint64_t incarnation = 0;
  std::string transport;
  std::string address;  // Opaque: Connection::address.
};

// Asks the writer's server to keep a mirror up to date. Sent again, with the next epoch, when its readers change.
struct MirrorOffer {
  uint64_t mirror = 0;
  uint32_t epoch = 0;
  uint64_t writer = 0;   // Its incarnation.
  uint64_t readers = 0;  // Of requests: a mask of FFN ranks.
  int reply_reader = 0;  // Of replies: the attention rank.
  uint64_t address = 0;  // With `key`, what the transport needs to write there.
  uint64_t key = 0;
};

// Answered on the data connection, behind the last write to that mirror.
struct MirrorWithdrawal {
  uint64_t mirror = 0;
};

using Message = std::variant<Refusal, StatusQuery, Claim, Attached, Peer, Trouble, Traffic, Node, Release, Cluster,
                             LinkHello, MirrorOffer, MirrorWithdrawal>;

// JSON: an object with the fields above and a "type". Both throw InvalidArgument.
std::string encode(const Message& message);
Message decode(std::string_view text);

// Builds a visitor from lambdas.
template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace afdlink
