// What one server puts in the header of a transport write to another: a Notice, and for kBlock the block's Header.
#pragma once

#include <cstdint>

#include "afdlink/proto/block.h"
#include "afdlink/transport/transport.h"

namespace afdlink {

struct Notice {
  enum class Type : uint16_t {
    kBlock,
    kWriterLost,  // Everything that it had published has been sent.
    kRetired,     // Answers a withdrawal: nothing more will be written to this mirror.
  };

  uint64_t mirror = 0;
  uint32_t epoch = 0;  // Of the offer that it serves.
  uint16_t stage = 0;
  Type type = Type::kBlock;
};

struct BlockNotice {
  Notice notice;
  Header header;

  size_t used_bytes() const { return sizeof notice + header.used_words() * sizeof(uint64_t); }
};
static_assert(sizeof(Notice) == 16 && sizeof(BlockNotice) <= kMaxHeaderBytes);

}  // namespace afdlink
