#include "afdlink/daemon/server/mirror.h"

#include "afdlink/base/bits.h"
#include "afdlink/base/random.h"

namespace afdlink {

Mirror::Mirror(Transport& transport, RailMask near, const Group& group, Role writer, std::optional<DeviceMemory> device)
    : id_(random_id()),
      writer_(writer),
      layout_(mirror_layout(group, writer)),
      on_device_(device.has_value()),
      control_fd_(ControlArea::create(layout_)),
      outbox_fd_(device ? std::move(device->handle) : create_shared_memory("afdlink-mirror", layout_.outbox_bytes())),
      control_(control_fd_.get(), layout_, Access::kWrite),
      region_(transport.add_region((device ? device->dma_buf : outbox_fd_).get(), layout_.outbox_bytes(),
                                   Region::Use::kTarget, near)) {}

bool Mirror::receive(const Notice& notice, std::span<const std::byte> header_bytes, const MirrorReaders& readers) {
  if (notice.type != Notice::Type::kBlock) {
    (notice.type == Notice::Type::kWriterLost ? writer_lost_ : retired_).store(true);
    return true;
  }
  // A block that was chosen for other readers comes again once the sender has the new offer.
  if (notice.epoch != readers.epoch || notice.stage >= layout_.blocks || header_bytes.size() > sizeof(Header))
    return false;
  Header header;
  std::ranges::copy(header_bytes, reinterpret_cast<std::byte*>(&header));
  if (header.used_words() * sizeof(uint64_t) != header_bytes.size()) return false;

  header.posted_ns = now().count();  // The sender's clock means nothing here.
  header.times.wire_ns += static_cast<uint32_t>(header.posted_ns);
  header.mirrored = 1;
  control_.slot(notice.stage).publish(header);
  control_.head().publications.fetch_add(1);  // The full fence that a Bell needs.
  for (const auto& reader : readers.ranks) {
    if (writer_ == Role::kFfn || (header.ranks & bit(reader->claim().rank)) != 0) reader->bell().ring();
  }
  return false;
}

void Mirror::admit(const MirrorReaders& readers) {
  if (writer_ == Role::kFfn) return;  // Replies have one reader for life.
  uint64_t newcomers = 0;
  for (const auto& reader : readers.ranks) {
    const Claim& claim = reader->claim();
    if (std::exchange(admitted_[claim.rank], claim.incarnation) != claim.incarnation) newcomers |= bit(claim.rank);
  }
  for (uint64_t stage = 0; stage < layout_.blocks; ++stage) {
    Header header;
    if (control_.slot(stage).read(header) == 0 || (header.ranks & newcomers) == 0) continue;
    header.ranks &= ~newcomers;
    control_.slot(stage).publish(header);
    control_.head().publications.fetch_add(1);
    for (const auto& reader : readers.ranks)
      reader->bell().ring();  // One may have looked while it was being rewritten.
  }
}

}  // namespace afdlink
