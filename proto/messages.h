// Every control message. They describe state rather than events, so a peer that reconnects is simply told again.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "afdlink/base/error.h"
#include "afdlink/proto/group.h"
#include "afdlink/proto/readings.h"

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

// Sent every kTicksPerHeartbeat ticks on each connection whose silence matters.
struct Heartbeat {
  // From an attention rank: the drains that it has heard of, and that none of its requests waits on.
  std::vector<uint64_t> cleared;
};

// ---- Rank and server

// Where a rank's kernels run and its blocks lie.
struct Memory {
  std::string device = "cpu";
  // Empty for host memory. Otherwise the blocks are on the device, and only ranks that name the same domain read them.
  std::string domain;
  std::string reason;  // Why a GPU rank chose so.
  std::string pci;     // A GPU's address, as in sysfs.

  bool on_gpu() const { return device != "cpu"; }
  bool on_device() const { return !domain.empty(); }
  // Of a writer on the same node.
  bool reads_in_place(const Memory& writer) const { return !writer.on_device() || writer.domain == domain; }
  bool operator==(const Memory&) const = default;
};

// Before a GPU rank attaches: asks the server to copy the first kProbeBytes of device memory to the next kProbeBytes,
// through the NIC. It comes with a dma-buf, and the server repeats it as its answer, or refuses.
struct Probe {
  std::string pci;  // The GPU's, so that its nearest NIC is the one tried.
};
inline constexpr uint64_t kProbeBytes = 4096;

// A rank sends it with its control area and its outbox. For an outbox on a device that is a handle that neighbours can
// import, and a dma-buf follows if the NIC can reach it. The server passes the claim on to the scheduler.
struct Claim {
  Group group;
  Role role = Role::kAttention;
  int rank = 0;
  uint64_t incarnation = 0;
  bool held = false;  // It has been granted before: a daemon restarted.
  // Set by the server:
  uint32_t user = 0;
  uint64_t drain = 0;  // For a scheduler that has forgotten it.

  Memory memory;
  std::optional<uint32_t> for_user;  // The operator may attach a rank in another user's name.
};

// The claim is granted. Comes with the server's control area and an eventfd that wakes it, after a Peer for each rank
// of the other role.
struct Attached {};

enum class Place : uint8_t {
  kNowhere,  // Vacant, not reachable yet, or where it was before.
  kLocal,    // Comes with its control area and outbox.
  kMirror,   // Comes with the mirror's control area and outbox.
};

struct Peer {
  int rank = 0;
  uint64_t incarnation = 0;  // Zero if nobody holds the rank.
  Place place = Place::kNowhere;
  std::string node;
  bool suspect = false;
  uint64_t drain = 0;
  // Of the memory that comes with it:
  bool on_device = false;  // The outbox is a handle to import.
  bool from_gpu = false;   // Its writer cannot ring a bell.
  bool fellow = false;     // It is not of the other role, but in this rank's reduce group and domain.

  bool operator==(const Peer&) const = default;
};

// The server cannot allocate on a device, so it asks a reader for the memory of one mirror. The rank repeats this as
// its answer, with a handle and a dma-buf.
struct MirrorMemory {};

// What keeps this rank's exchanges from moving, for its error messages. Empty when nothing does.
struct Trouble {
  std::string text;
};

struct RailTraffic {
  std::string name;
  uint64_t bytes = 0;
  uint64_t work_requests = 0;
  uint64_t doorbells = 0;
  uint64_t flushes = 0;
};

// What a server has written to its links since it started.
struct Traffic {
  uint64_t transfers = 0;
  uint64_t ranges = 0;
  uint64_t bytes = 0;
  uint64_t deferrals = 0;          // Transfers that had to wait for room on their link.
  std::vector<RailTraffic> rails;  // Only RDMA ports count.
};

// ---- Server and scheduler

struct RailState {
  std::string transport;
  std::string name;
  std::string trouble;  // Why it carries nothing at present.

  bool operator==(const RailState&) const = default;
};

struct LinkState {
  std::string node;
  std::string transport;
  std::vector<std::string> rails;  // This end's.

  bool operator==(const LinkState&) const = default;
};

// A server's first message, sent again when it changes.
struct Node {
  std::string name;
  uint64_t incarnation = 0;
  std::string address;    // Where it accepts links.
  std::string transport;  // The one that it prefers.
  std::string cpus;       // Empty if it has claimed none.
  int pid = 0;
  std::vector<LinkState> links;
  std::vector<RailState> rails;  // Of each transport in turn.
  bool connected = true;         // Set by the scheduler.

  bool operator==(const Node&) const = default;
};

struct Release {
  uint64_t incarnation = 0;
};

// What a server sees of one of its ranks, sent when it changes.
struct Report {
  uint64_t incarnation = 0;
  bool silent = false;
  std::vector<uint64_t> cleared;  // See Heartbeat.

  bool operator==(const Report&) const = default;
};

struct Holder {
  Role role = Role::kAttention;
  int rank = 0;
  uint64_t incarnation = 0;
  std::string node;
  bool suspect = false;
  uint64_t drain = 0;  // Not zero while new dispatches avoid this FFN rank. Each drain has a value of its own.
  std::vector<uint64_t> cleared;
  Memory memory;

  bool operator==(const Holder&) const = default;
};

struct GroupState {
  std::string name;
  int attention_ranks = 0;
  int ffn_ranks = 0;
  std::vector<Holder> holders;
  uint32_t user = 0;

  bool operator==(const GroupState&) const = default;
};

// All that the scheduler knows. A claim is granted by appearing here.
struct Cluster {
  std::string scheduler_cpus;
  std::vector<Node> nodes;
  std::vector<GroupState> groups;
  int64_t silence_ms = 1000;  // After which a rank or a node is suspect.

  bool operator==(const Cluster&) const = default;
};

// From a tool to the scheduler, which answers with a Cluster. It takes the FFN ranks that match every field given.
struct Drain {
  std::string group;
  std::optional<int> rank;
  std::string node;
  bool undo = false;

  bool matches(const std::string& group_name, const Holder& holder) const {
    return holder.role == Role::kFfn && (group.empty() || group == group_name) &&
           rank.value_or(holder.rank) == holder.rank && (node.empty() || node == holder.node);
  }
};

// ---- Server and server

// The dialler sends the first, and the other side answers with its own.
struct LinkHello {
  std::string node;
  uint64_t incarnation = 0;
  std::string transport;
  std::vector<std::string> addresses;  // Each data connection's Connection::address. Empty for one that has failed.
  std::string trouble;                 // Why it has.
  bool trial = false;                  // The link is only for a test transfer.
};

// From a tool, in place of a hello: make test transfers to another node, and answer with a Measurement.
struct Survey {
  Node peer;
  int rail = 0;  // In the Node::rails of the server that is asked.
};

struct Measurement {
  std::string failure;
  double round_trip_us = 0;
  double bytes_per_s = 0;
};

// Asks the writer's server to keep a mirror up to date. Sent again, with the next epoch, when its readers change.
struct MirrorOffer {
  uint64_t mirror = 0;
  uint32_t epoch = 0;
  uint64_t writer = 0;   // Its incarnation.
  uint64_t readers = 0;  // Of requests: a mask of FFN ranks.
  int reply_reader = 0;  // Of replies: the attention rank, and its incarnation.
  uint64_t reply_incarnation = 0;
  std::vector<uint8_t> key;  // What the transport needs to write there.
  uint32_t connection = 0;   // Which of the link's to write on.
};

// Answered on the data connection, behind the last write to that mirror.
struct MirrorWithdrawal {
  uint64_t mirror = 0;
};

using Message = std::variant<Refusal, StatusQuery, Claim, Attached, Peer, Trouble, Traffic, Node, Release, Cluster,
                             LinkHello, MirrorOffer, MirrorWithdrawal, Heartbeat, Report, Drain, Probe, MirrorMemory,
                             Survey, Measurement, ReadingsQuery, Readings, TraceQuery, TraceChunk, TraceEnd>;

inline constexpr int kMaxNesting = 8;

// JSON: an object with the fields above and a "type". Both throw InvalidArgument.
std::string encode(const Message& message);
Message decode(std::string_view text);

// For the tools, which thus need not compile the JSON library. The first is the cluster with two more fields.
std::string encode_status(const Cluster& cluster, const std::vector<Readings>& readings,
                          const std::vector<Verdict>& verdicts);
std::string json_string(const std::string& text);

// Builds a visitor from lambdas.
template <typename... Handlers>
struct Overloaded : Handlers... {
  using Handlers::operator()...;
};
template <typename... Handlers>
Overloaded(Handlers...) -> Overloaded<Handlers...>;

}  // namespace afdlink
