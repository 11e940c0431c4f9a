#include "afdlink/proto/block.h"

#include "afdlink/base/bits.h"
#include "afdlink/proto/dense.h"

namespace afdlink {

OutboxLayout mirror_layout(const Group& group, Role writer) {
  const bool requests = writer == Role::kAttention;
  uint64_t bytes = dense_block_bytes((requests ? group.request_bytes : group.reply_bytes).value_or(0));
  if (group.moe) {
    const RoutedLayout routed = routed_layout(group);
    bytes = std::max(bytes, requests ? routed.request_bytes(group.max_tokens) : routed.reply_bytes(group.max_tokens));
  }
  return {.blocks = static_cast<uint64_t>(group.stages), .block_bytes = round_up(bytes, kMapAlignment)};
}

OutboxLayout outbox_layout(const Group& group, Role writer) {
  OutboxLayout layout = mirror_layout(group, writer);
  if (writer == Role::kAttention) {
    layout.rows_per_block = group.moe ? group.max_tokens : 0;
    layout.log_words = group.stages * stage_log(group).words();
    return layout;
  }
  layout.blocks *= group.attention_ranks;
  if (group.moe) {
    for (const std::vector<int>& experts : group.moe->placement)
      layout.log_words = std::max(layout.log_words, experts.size());
  }
  return layout;
}

uint64_t node_bytes(const Group& group, Role role) {
  return outbox_layout(group, role).total_bytes() +
         group.ranks(other(role)) * mirror_layout(group, other(role)).total_bytes();
}

Fd ControlArea::create(const OutboxLayout& layout) {
  Fd fd = create_shared_memory("afdlink-control", layout.control_bytes());
  checked(::pwrite(fd.get(), &kFormatVersion, sizeof kFormatVersion, offsetof(ControlHead, format_version)),
          "write a control area");
  return fd;
}

ControlArea::ControlArea(int fd, const OutboxLayout& layout, Access access)
    : layout_(layout), mapping_(fd, 0, layout.control_bytes(), access) {
  if (const uint32_t version = head().format_version; version != kFormatVersion) {
    throw InvalidArgument("a control area has format version {}, and this program has {}", version, kFormatVersion);
  }
}

}  // namespace afdlink
