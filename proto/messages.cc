#include "afdlink/proto/messages.h"

#include <array>
#include <nlohmann/json.hpp>

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) { out = value ? json(*value) : json(); }
  static void from_json(const json& in, std::optional<T>& value) {
    value = in.is_null() ? std::nullopt : std::optional(in.get<T>());
  }
};

namespace afdlink {

using nlohmann::json;

static void to_json(json& out, Float type) { out = to_string(type); }
static void from_json(const json& in, Float& type) { type = parse_float(in.get<std::string>()); }
static void to_json(json& out, Wire wire) { out = to_string(wire); }
static void from_json(const json& in, Wire& wire) { wire = parse_wire(in.get<std::string>()); }
static void to_json(json& out, Role role) { out = to_string(role); }
static void from_json(const json& in, Role& role) {
  role = in == "ffn" ? Role::kFfn : Role::kAttention;
  if (in != to_string(role)) throw InvalidArgument("a role must be attention or ffn");
}

template <typename Empty>
  requires std::is_empty_v<Empty>
static void to_json(json& out, const Empty& /*message*/) {
  out = json::object();
}
template <typename Empty>
  requires std::is_empty_v<Empty>
static void from_json(const json& /*in*/, Empty& /*message*/) {}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Moe, experts, topk, wire, placement, activation, reduce_groups)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Group, name, attention_ranks, ffn_ranks, hidden, max_tokens, stages, dtype, moe,
                                   request_bytes, reply_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Refusal, code, reason, incarnation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Memory, device, domain, reason, pci)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Claim, group, role, rank, incarnation, held, user, drain, memory, for_user)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Peer, rank, incarnation, place, node, suspect, drain, on_device, from_gpu, fellow)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trouble, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Probe, pci)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RailTraffic, name, bytes, work_requests, doorbells, flushes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Traffic, transfers, ranges, bytes, deferrals, rails)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RailState, transport, name, trouble)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LinkState, node, transport, rails)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Node, name, incarnation, address, transport, cpus, pid, links, rails, connected)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Release, incarnation)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Holder, role, rank, incarnation, node, suspect, drain, cleared, memory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GroupState, name, attention_ranks, ffn_ranks, holders, user)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cluster, scheduler_cpus, nodes, groups, silence_ms)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LinkHello, node, incarnation, transport, addresses, trouble, trial)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Survey, peer, rail)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Measurement, failure, round_trip_us, bytes_per_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MirrorOffer, mirror, epoch, writer, readers, reply_reader, reply_incarnation, key,
                                   connection)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MirrorWithdrawal, mirror)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Heartbeat, cleared)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, incarnation, silent, cleared)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Drain, group, rank, node, undo)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Spread, low_ns, median_ns)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PairReading, ffn, samples, wire, queue, compute)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AwaitedRequest, stage, layer, ticket, age_ms, awaited)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankReading, group, role, rank, incarnation, stages, exchanges_per_s, bytes_per_s,
                                   samples, p50_ns, p99_ns, pack_ns, combine_ns, reply_ns, round_ns, own, pairs, waits,
                                   tokens_per_s, serving)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Readings, node, trouble, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Straggler, cause, role, rank, nodes, excess_ns, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verdict, group, measured, stragglers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TraceQuery, duration_ms, spans, group)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TraceChunk, group, rank, incarnation, began_ns, read_ns, gpu_clock, missed, words)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TraceEnd, full)

namespace {

// In the order of Message's alternatives.
constexpr std::array kTypes{
    "refusal",  "status_query", "claim",       "attached",      "peer",         "trouble",           "traffic",
    "node",     "release",      "cluster",     "link_hello",    "mirror_offer", "mirror_withdrawal", "heartbeat",
    "report",   "drain",        "probe",       "mirror_memory", "survey",       "measurement",       "readings_query",
    "readings", "trace_query",  "trace_chunk", "trace_end"};
static_assert(kTypes.size() == std::variant_size_v<Message>);

template <size_t Index = 0>
Message decode_as(const std::string& type, const json& in) {
  if constexpr (Index == kTypes.size()) {
    throw InvalidArgument("a message has an unknown type");
  } else {
    if (type == kTypes[Index]) return in.get<std::variant_alternative_t<Index, Message>>();
    return decode_as<Index + 1>(type, in);
  }
}

json tagged(const Message& message) {
  json out = std::visit([](const auto& alternative) { return json(alternative); }, message);
  out["type"] = kTypes[message.index()];
  return out;
}

std::string dump(const json& out) {
  try {
    return out.dump();
  } catch (const json::exception& error) {
    throw InvalidArgument("names must be UTF-8: {}", error.what());
  }
}

}  // namespace

std::string encode(const Message& message) { return dump(tagged(message)); }

std::string encode_status(const Cluster& cluster, const std::vector<Readings>& readings,
                          const std::vector<Verdict>& verdicts) {
  json out = tagged(cluster);
  out["readings"] = readings;
  out["verdicts"] = verdicts;
  return dump(out);
}

std::string json_string(const std::string& text) { return dump(text); }

Message decode(std::string_view text) {
  try {
    const json in = json::parse(text, [](int depth, json::parse_event_t, json&) {
      check_range("a message's nesting", depth, 0, kMaxNesting);
      return true;
    });
    return decode_as(in.at("type").get<std::string>(), in);
  } catch (const json::exception& error) {
    // The library's text quotes the input, which may not be text at all.
    throw InvalidArgument("a message is malformed (JSON error {})", error.id);
  }
}

}  // namespace afdlink
