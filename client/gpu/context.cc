#include "afdlink/client/gpu/context.h"

#include "afdlink/base/bits.h"
#include "afdlink/client/gpu/module.h"
#include "afdlink/client/request.h"

namespace afdlink::gpu {

Context::Context(const Group& group, Role role, const DeviceOptions& options, const RankOptions& rank_options)
    : device_(open_device(options.device)),
      outbox_(*device_, outbox_layout(group, role), options, socket_of(rank_options)),
      board_(*device_),
      mapper_(*device_, board(), outbox_.memory(), mirror_layout(group, other(role)).outbox_bytes()) {}

SumShare Context::share_of(const Rank& rank) {
  const uint64_t members = rank.reduce_groups()[rank.rank()];
  const uint32_t size = size_of_set(members);
  const uint32_t first = size_of_set(members & low_bits(rank.rank()));
  const uint32_t senders = size == 1 ? 0 : (rank.peers() + size - 1 - first) / size;
  Tally& tally = rank.control().head().tally;
  return {.members = members,
          .ffn_ranks = static_cast<uint32_t>(rank.group().ffn_ranks),
          .senders = senders,
          .first_sender = first,
          .own_rows = allocate<std::byte>(senders * mirror_layout(rank.group(), Role::kFfn).outbox_bytes()),
          .sums = outbox_.on_device(&tally.sums),
          .missed_sums = outbox_.on_device(&tally.missed_sums)};
}

RankMemory Context::describe(const Rank& rank) {
  const bool ffn = rank.role() == Role::kFfn;
  const bool combines_groups = !ffn && rank.has_reduce_groups();
  return {.layout = rank.routed(),
          .rank = rank.rank(),
          .peers = rank.peers(),
          .stages = rank.group().stages,
          .incarnation = rank.incarnation(),
          .board = board_.device(),
          .counters = allocate<Counters>(1),
          .publications = outbox_.on_device(&rank.control().head().publications),
          .slots = outbox_.on_device(&rank.control().slot(0)),
          .outbox = rank.payload(0),
          .block_bytes = outbox_layout(rank.group(), rank.role()).block_bytes,
          .peer_block_bytes = mirror_layout(rank.group(), other(rank.role())).block_bytes,
          .reduce_groups =
              combines_groups ? upload(std::vector(rank.reduce_groups().begin(), rank.reduce_groups().end())) : nullptr,
          .share = ffn ? share_of(rank) : SumShare{}};
}

std::optional<Fault> Context::take_fault() {
  uint64_t raised = shared(board().acknowledged).load();
  if (shared(board().faults).load() == raised) return std::nullopt;
  // Copied first: once it is acknowledged, a kernel may record the next.
  const Fault fault = board().fault;
  if (!shared(board().acknowledged).compare_exchange_strong(raised, raised + 1)) return std::nullopt;
  return fault;
}

void Context::check_not_capturing(Stream stream, const char* call, const char* instead) const {
  if (device_->is_capturing(stream)) throw InvalidArgument("{} cannot be captured in a graph; {}", call, instead);
}

void Context::drain(Rank& rank, Stream stream) const {
  rank.wait_for_gpu([&] { return device_->is_idle(stream); });
}

void raise_common(const Rank& rank, const Fault& fault) {
  if (fault.code == Fault::Code::kEnded) rank.check();
  if (fault.code == Fault::Code::kReplaced) throw_replaced(rank);
  if (fault.code == Fault::Code::kMapping) {
    throw Unavailable("{} had to end its wait on stage {}, so that the GPU could map a peer's memory; wait again",
                      rank_name(rank.role(), rank.rank()), fault.stage);
  }
}

std::string describe_tensors(const Header& header) {
  std::array<Tensor, kMaxTensors> tensors;
  if (header.detail_words > Header::kMaxDetailWords || !read_dense(header, nullptr, UINT64_MAX, tensors))
    return "malformed tensors";
  std::string text;
  for (const Tensor& tensor : std::span(tensors).first(header.count)) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", to_string(tensor.dtype), to_string(tensor.shape));
  }
  return text.empty() ? "no tensors" : text;
}

Unpacking::Unpacking(const Rank& rank, std::span<const RankOutputs> outputs) : rank_(rank), outputs_(outputs) {
  PeerSet named{};
  for (const RankOutputs& one : outputs) {
    check_range("a rank in out", one.rank, 0, rank.peers() - 1);
    if (named.has(one.rank)) throw InvalidArgument("out has rank {} twice", one.rank);
    named.add(one.rank);
    describe(one);
  }
}

void Unpacking::expect(std::span<uint64_t> shapes) const {
  for (const RankOutputs& one : outputs_) {
    const Header header = describe(one);
    ShapeDigest digest;
    for (const uint64_t word : std::span(header.detail).first(header.detail_words)) digest.add(word);
    shapes[one.rank] = digest.value();
  }
}

Header Unpacking::describe(const RankOutputs& outputs, std::span<Transfer> transfers) const {
  check_range("the number of a rank's tensors in out", std::ssize(outputs.tensors), 0, kMaxTensors);
  std::array<Tensor, kMaxTensors> tensors;
  std::ranges::copy(outputs.tensors, tensors.begin());
  const bool replies = rank_.role() == Role::kAttention;
  const DensePlan plan({tensors.data(), outputs.tensors.size()}, nullptr,
                       (replies ? rank_.group().reply_bytes : rank_.group().request_bytes).value_or(0),
                       replies ? "reply_bytes" : "request_bytes");
  for (size_t i = 0; i < outputs.tensors.size(); ++i) {
    auto* target = static_cast<std::byte*>(outputs.tensors[i].data);
    if (target == nullptr && plan.bytes(i) != 0) throw InvalidArgument("tensor {} in out has no data", i);
    if (!transfers.empty()) transfers[i] = {target, plan.offset(i), plan.bytes(i), outputs.rank};
  }
  Header header;
  plan.describe(header);
  return header;
}

}  // namespace afdlink::gpu
