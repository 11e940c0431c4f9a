// The C ABI: errors, groups, and what both roles have.
#include "bridge.h"

namespace afdlink::c {
namespace {

// Not a string, so that reporting an error cannot fail.
thread_local std::array<char, 4096> last_error;

Group group_of(const afdlink_group* pointer) {
  const afdlink_group theirs = versioned<afdlink_group>(&given(pointer, "group"), AFDLINK_GROUP_INIT, "group");
  const auto room = [](const char* name, int64_t bytes) {
    check_range(name, bytes, -1, kMaxOutboxBytes);
    return bytes == AFDLINK_DEFAULT ? std::nullopt : std::optional<uint64_t>(bytes);
  };
  Group group{.name = &given(theirs.name, "the group's name"),
              .attention_ranks = theirs.attention_ranks,
              .ffn_ranks = theirs.ffn_ranks,
              .hidden = theirs.hidden,
              .max_tokens = theirs.max_tokens,
              .stages = theirs.stages,
              .request_bytes = room("request_bytes", theirs.request_bytes),
              .reply_bytes = room("reply_bytes", theirs.reply_bytes)};
  if (theirs.dtype != nullptr) group.dtype = parse_float(theirs.dtype);
  if (theirs.experts == 0) return resolved(group);

  Moe& moe = group.moe.emplace(Moe{.experts = theirs.experts, .topk = theirs.topk});
  if (theirs.wire != nullptr) moe.wire = parse_wire(theirs.wire);
  if (theirs.activation != nullptr) moe.activation = theirs.activation;
  check_range("ffn_ranks", theirs.ffn_ranks, 1, kMaxFfnRanks);
  moe.reduce_groups.resize(kMaxFfnRanks);
  for (int rank = 0; theirs.reduce_groups != nullptr && rank < theirs.ffn_ranks; ++rank) {
    check_range("an entry of reduce_groups", theirs.reduce_groups[rank], -1, kMaxFfnRanks - 1);
    if (theirs.reduce_groups[rank] >= 0) moe.reduce_groups[theirs.reduce_groups[rank]].push_back(rank);
  }
  if (theirs.placement != nullptr) {
    const int32_t* starts = &given(theirs.placement_starts, "placement_starts");
    for (int rank = 0; rank < theirs.ffn_ranks; ++rank) {
      check_range("an entry of placement_starts", starts[rank], 0, starts[rank + 1]);
      check_range("an entry of placement_starts", starts[rank + 1], 0, kMaxPlacedExperts);
      moe.placement.emplace_back(theirs.placement + starts[rank], theirs.placement + starts[rank + 1]);
    }
  }
  return resolved(group);
}

template <typename OnCpu, typename OnGpu>
afdlink_status open(const afdlink_group* spec, int32_t rank, const afdlink_options* pointer, afdlink_rank** result) {
  return guarded([&] {
    given(result, "result");
    const Group group = group_of(spec);
    const afdlink_options theirs = versioned<afdlink_options>(pointer, AFDLINK_OPTIONS_INIT, "options");
    FfnOptions options{{theirs.socket != nullptr ? theirs.socket : "", limit(theirs.timeout)}};
    check_range("max_batch_rows", theirs.max_batch_rows, -1, INT64_MAX);
    if (theirs.max_batch_rows != AFDLINK_DEFAULT) options.max_batch_rows = theirs.max_batch_rows;
    options.linger = limit(theirs.linger).value_or(options.linger);
    options.sum_wait = limit(theirs.sum_wait).value_or(options.sum_wait);
    if (theirs.device == nullptr || theirs.device == std::string_view("cpu")) {
      *result = new afdlink_rank{rank, OnCpu(group, rank, options)};
    } else {
      *result = new afdlink_rank{
          rank, OnGpu(group, rank, {theirs.device, theirs.memory != nullptr ? theirs.memory : "auto"}, options)};
    }
  });
}

afdlink_status with_rank(afdlink_rank* rank, const auto& call) {
  return guarded([&] { std::visit(call, given(rank, "rank").role); });
}

}  // namespace

afdlink_status report_exception() noexcept {
  static_assert(AFDLINK_UNAVAILABLE == 1 + static_cast<int>(ErrorCode::kUnavailable));
  try {
    throw;
  } catch (const std::exception& error) {
    std::strncpy(last_error.data(), error.what(), last_error.size() - 1);
    const auto* typed = dynamic_cast<const Error*>(&error);
    return typed != nullptr ? static_cast<afdlink_status>(1 + static_cast<int>(typed->code())) : AFDLINK_UNAVAILABLE;
  }
}

Layout layout_of(int32_t layout) {
  check_range("layout", layout, AFDLINK_CONTIGUOUS, AFDLINK_TOKENS);
  return static_cast<Layout>(layout);
}

void copy_messages(std::span<const RankTensors> from, std::span<const gpu::RankOutputs> to) {
  for (const bool checked : {false, true}) {
    for (const auto& [rank, tensors] : from) {
      const auto targets = std::ranges::find(to, rank, &gpu::RankOutputs::rank);
      if (targets == to.end() || targets->tensors.size() != tensors.size())
        throw InvalidArgument("out needs {} tensors for rank {}", tensors.size(), rank);
      for (size_t i = 0; i < tensors.size(); ++i) {
        const auto& [data, dtype, shape] = tensors[i];
        if (!checked) expect_tensor("a tensor in out", targets->tensors[i], dtype, shape);
        if (checked)
          std::copy_n(static_cast<const std::byte*>(data), byte_size(dtype, shape).value_or(0),
                      static_cast<std::byte*>(targets->tensors[i].data));
      }
    }
  }
}

}  // namespace afdlink::c

using namespace afdlink;     // NOLINT(google-build-using-namespace)
using namespace afdlink::c;  // NOLINT(google-build-using-namespace)

const char* afdlink_error() { return last_error.data(); }
const char* afdlink_version() { return AFDLINK_VERSION; }

afdlink_status afdlink_capacity(const afdlink_group* group, int32_t ffn_rank, afdlink_layout layout, int32_t align,
                                int64_t* rows) {
  return guarded([&] {
    given(rows, "rows") = static_cast<int64_t>(capacity(group_of(group), ffn_rank, align, layout_of(layout)));
  });
}

afdlink_status afdlink_get_row_format(const afdlink_group* group, afdlink_row_format* format) {
  return guarded([&] { given(format, "format") = routed_layout(group_of(group)).row_format(); });
}

afdlink_status afdlink_allocate_offsets(afdlink_plan* plan, afdlink_layout layout, int32_t align) {
  return guarded([&] { allocate_offsets(given(plan, "plan"), layout_of(layout), align); });
}

afdlink_status afdlink_attention_open(const afdlink_group* group, int32_t rank, const afdlink_options* options,
                                      afdlink_rank** result) {
  return c::open<Attention, gpu::Attention>(group, rank, options, result);
}

afdlink_status afdlink_ffn_open(const afdlink_group* group, int32_t rank, const afdlink_options* options,
                                afdlink_rank** result) {
  return c::open<Ffn, gpu::Ffn>(group, rank, options, result);
}

afdlink_status afdlink_wait_ready(afdlink_rank* rank, double timeout) {
  return with_rank(rank, [&](auto& own) { own.wait_ready(limit(timeout)); });
}

afdlink_status afdlink_check(afdlink_rank* rank) {
  return with_rank(rank, [](auto& own) { own.check(); });
}
afdlink_status afdlink_close(afdlink_rank* rank) {
  return with_rank(rank, [](auto& own) { own.close(); });
}
void afdlink_free(afdlink_rank* rank) { delete rank; }
