#include "afdlink/transport/verbs/connection.h"

#include <arpa/inet.h>

#include <algorithm>
#include <sstream>

#include "afdlink/base/random.h"

namespace afdlink {

// ---- Set-up

VerbsConnection::VerbsConnection(const Port& port)
    : port_(port),
      outgoing_headers_(port, Mapping::anonymous(kMaxWrites * kMaxHeaderBytes), Region::Use::kSource),
      incoming_headers_(port, Mapping::anonymous(kRingSlots * kMaxHeaderBytes), Region::Use::kTarget),
      channel_(created(ibv_create_comp_channel(port.context()), "a completion channel")),
      // When the queue pair fails, even unsignalled requests complete, and a queue that overruns is dead.
      completions_(created(ibv_create_cq(port.context(), kSendQueueDepth + kReceives, nullptr, channel_.get(), 0),
                           "a completion queue")),
      first_psn_(random_id() & 0xffffff) {
  checked(::fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "make a completion channel non-blocking");
  create_queue_pair();
  modify({.qp_state = IBV_QPS_INIT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .port_num = port.number()},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  if (!post_receives(kReceives)) throw Unavailable("{}", failure());
}

void VerbsConnection::create_queue_pair() {
  ibv_qp_init_attr attributes{.send_cq = completions_.get(),
                              .recv_cq = completions_.get(),
                              .cap = {.max_send_wr = kSendQueueDepth,
                                      .max_recv_wr = kReceives,
                                      .max_send_sge = 1,
                                      .max_recv_sge = 1,
                                      .max_inline_data = kWantedInline},
                              .qp_type = IBV_QPT_RC};
  ibv_qp* queue_pair = ibv_create_qp(port_.protection_domain(), &attributes);
  if (queue_pair == nullptr) {  // No query tells a device's inline limit.
    attributes.cap.max_inline_data = 0;
    queue_pair = ibv_create_qp(port_.protection_domain(), &attributes);
  }
  queue_pair_.reset(created(queue_pair, "a queue pair"));
  inline_bytes_ = attributes.cap.max_inline_data;
}

void VerbsConnection::modify(ibv_qp_attr attributes, int mask) {
  if (const int error = ibv_modify_qp(queue_pair_.get(), &attributes, mask | IBV_QP_STATE)) {
    throw Unavailable("cannot connect a queue pair on {}: {}", port_.description(), errno_text(error));
  }
}

std::string VerbsConnection::address() const {
  const auto& gid = port_.gid().gid.global;
  const RegionKey headers = incoming_headers_.key();
  return fmt::format("{} {} {} {} {} {} {} {}", queue_pair_->qp_num, first_psn_, port_.attributes().lid,
                     uint64_t{gid.subnet_prefix}, uint64_t{gid.interface_id},
                     static_cast<int>(port_.attributes().active_mtu), headers.address, headers.key);
}

void VerbsConnection::confirm(const std::string& answer) {
  ibv_qp_attr receive{.qp_state = IBV_QPS_RTR, .max_dest_rd_atomic = 1, .min_rnr_timer = 1};  // 0.01 ms
  ibv_ah_attr& path = receive.ah_attr;
  int mtu = 0;
  std::istringstream fields(answer);
  fields >> receive.dest_qp_num >> receive.rq_psn >> path.dlid >> path.grh.dgid.global.subnet_prefix >>
      path.grh.dgid.global.interface_id >> mtu >> peer_headers_.address >> peer_headers_.key;
  if (!fields || mtu < IBV_MTU_256 || mtu > IBV_MTU_4096)
    throw InvalidArgument("the peer's verbs address is malformed");
  receive.path_mtu = std::min(static_cast<ibv_mtu>(mtu), port_.attributes().active_mtu);
  path.port_num = port_.number();
  path.is_global = port_.is_ethernet() ? 1 : 0;  // InfiniBand addresses by LID.
  path.grh.sgid_index = port_.gid().gid_index;
  path.grh.hop_limit = 255;
  modify(receive, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                      IBV_QP_MIN_RNR_TIMER);
  // Seven tries of 67 ms give up on a dead path in half a second. A receiver that is only slow is waited for without
  // end.
  modify({.qp_state = IBV_QPS_RTS,
          .sq_psn = first_psn_,
          .max_rd_atomic = 1,
          .timeout = 14,
          .retry_cnt = 6,
          .rnr_retry = 7},
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

// ---- Data path

ibv_send_wr* VerbsConnection::append(uint32_t& length, const ibv_sge& source, uint64_t target, uint64_t key) {
  if (length == kMaxChain) {
    fail("a write needs too many of this port's messages");
    return nullptr;
  }
  sources_[length] = source;
  ibv_send_wr& request = chain_[length];
  request = {.sg_list = &sources_[length], .num_sge = source.length == 0 ? 0 : 1, .opcode = IBV_WR_RDMA_WRITE};
  request.wr.rdma = {.remote_addr = target, .rkey = static_cast<uint32_t>(key)};
  if (length != 0) chain_[length - 1].next = &request;
  ++length;
  return &request;
}

bool VerbsConnection::write(const Write& write) {
  if (failed() || started_ - finished_ == kMaxWrites) return false;
  const auto* source = static_cast<const VerbsRegion*>(write.source);
  const uint64_t longest = port_.attributes().max_msg_sz;
  uint32_t length = 0;
  for (const Range& range : write.ranges) {
    for (uint64_t offset = range.offset, end = offset + range.bytes; offset < end; offset += longest) {
      const ibv_sge piece{source->address() + write.source_base + offset,
                          static_cast<uint32_t>(std::min(longest, end - offset)), source->local_key()};
      const uint64_t target = write.target_key.address + write.target_base + offset;
      if (append(length, piece, target, write.target_key.key) == nullptr) return false;
    }
  }

  const uint64_t slot = started_ % kMaxWrites * kMaxHeaderBytes;
  std::ranges::copy(write.header, outgoing_headers_.data() + slot);
  const ibv_sge header{outgoing_headers_.address() + slot, static_cast<uint32_t>(write.header.size()),
                       outgoing_headers_.local_key()};
  ibv_send_wr* last =
      append(length, header, peer_headers_.address + started_ % kRingSlots * kMaxHeaderBytes, peer_headers_.key);
  if (last == nullptr || length > free_requests_) return false;
  last->wr_id = length;  // How much of the send queue its completion frees.
  last->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  last->imm_data = htonl(header.length);
  last->send_flags = IBV_SEND_SIGNALED | (header.length <= inline_bytes_ ? IBV_SEND_INLINE : 0);

  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(queue_pair_.get(), chain_.data(), &refused)) {
    fail("cannot post a write: " + errno_text(error));
    return false;
  }
  free_requests_ -= length;
  ++started_;
  return true;
}

bool VerbsConnection::poll(Receiver& receiver) {
  if (failed()) return false;
  std::array<ibv_wc, 16> completions;
  const int count = ibv_poll_cq(completions_.get(), completions.size(), completions.data());
  if (count < 0) fail("cannot poll the completion queue");
  if (count <= 0) return false;

  uint32_t receives = 0;
  for (const ibv_wc& completion : std::span(completions).first(count)) {
    if (completion.status != IBV_WC_SUCCESS) {
      fail(fmt::format("a completion on {} failed: {}", port_.device_name(), ibv_wc_status_str(completion.status)));
      return true;
    }
    if (completion.opcode == IBV_WC_RDMA_WRITE) {
      free_requests_ += completion.wr_id;
      ++finished_;
      continue;
    }
    const size_t bytes = std::min<size_t>(ntohl(completion.imm_data), kMaxHeaderBytes);
    receiver.on_header({incoming_headers_.data() + received_++ % kRingSlots * kMaxHeaderBytes, bytes});
    ++receives;
  }
  post_receives(receives);
  return true;
}

bool VerbsConnection::post_receives(uint32_t count) {
  if (count == 0) return true;
  std::array<ibv_recv_wr, kReceives> requests;
  for (uint32_t i = 0; i < count; ++i) requests[i] = {.next = i + 1 < count ? &requests[i + 1] : nullptr};
  ibv_recv_wr* refused = nullptr;
  const int error = ibv_post_recv(queue_pair_.get(), requests.data(), &refused);
  if (error != 0) fail("cannot post receives: " + errno_text(error));
  return error == 0;
}

void VerbsConnection::arm() {
  // Destroying a completion queue blocks until each of its events is acknowledged.
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) ibv_ack_cq_events(queue, 1);
  if (ibv_req_notify_cq(completions_.get(), 0) != 0) fail("cannot arm the completion queue");
}

}  // namespace afdlink
