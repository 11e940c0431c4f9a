#include "afdlink/transport/verbs/queues.h"

namespace afdlink {

RailQueues::RailQueues(const Port& port, int queue_pairs)
    : port_(port),
      buffers_(Mapping::anonymous(2 * kBuffers * kBufferBytes + kScratchBytes)),
      registration_(register_memory(port, buffers_.data(), buffers_.size(), IBV_ACCESS_LOCAL_WRITE)),
      channel_(created(ibv_create_comp_channel(port.context()), "a completion channel")),
      // When a queue pair fails, even unsignalled requests complete, and a queue that overruns is dead.
      completions_(created(
          ibv_create_cq(port.context(), queue_pairs * kSendQueueDepth + kBuffers + 1, nullptr, channel_.get(), 0),
          "a completion queue")) {
  checked(::fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "make a completion channel non-blocking");
  ibv_srq_init_attr attributes{.attr = {.max_wr = kBuffers, .max_sge = 2}};
  receives_.reset(created(ibv_create_srq(port.protection_domain(), &attributes), "a shared receive queue"));
  for (uint32_t buffer = 0; buffer < kBuffers; ++buffer) {
    if (const int error = post_receive(buffer)) throw Unavailable("cannot post receives: {}", errno_text(error));
  }
  loopback_ = create_queue_pair(1, IBV_ACCESS_REMOTE_READ);
  for (int i = 0; i < queue_pairs; ++i)
    queue_pairs_.push_back(create_queue_pair(kSendQueueDepth, IBV_ACCESS_REMOTE_WRITE));
}

RailQueues::QueuePair RailQueues::create_queue_pair(uint32_t depth, unsigned access) {
  ibv_qp_init_attr attributes{.send_cq = completions(),
                              .recv_cq = completions(),
                              .srq = receives_.get(),
                              .cap = {.max_send_wr = depth, .max_send_sge = 1, .max_inline_data = inline_bytes_},
                              .qp_type = IBV_QPT_RC};
  ibv_qp* raw = ibv_create_qp(port_.protection_domain(), &attributes);
  if (raw == nullptr) {  // No query tells a device's inline limit.
    attributes.cap.max_inline_data = 0;
    raw = ibv_create_qp(port_.protection_domain(), &attributes);
  }
  QueuePair queue_pair(created(raw, "a queue pair"));
  inline_bytes_ = std::min(inline_bytes_, attributes.cap.max_inline_data);
  modify(raw, {.qp_state = IBV_QPS_INIT, .qp_access_flags = access, .port_num = port_.number()},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  return queue_pair;
}

std::vector<uint32_t> RailQueues::queue_pair_numbers() const {
  std::vector<uint32_t> numbers;
  numbers.reserve(queue_pairs_.size());
  for (const QueuePair& queue_pair : queue_pairs_) numbers.push_back(queue_pair->qp_num);
  return numbers;
}

void RailQueues::connect(int index, Route route, uint32_t peer) const {
  // RoCE v2 makes its UDP source port from this, and a bond or a switch chooses a path by that port.
  route.path.grh.flow_label = 1 + (route.first_psn + index) % IB_GRH_FLOWLABEL_MASK;
  connect(queue_pair(index), route, peer);
}

void RailQueues::connect(ibv_qp* queue_pair, const Route& route, uint32_t peer) const {
  modify(
      queue_pair,
      {.qp_state = IBV_QPS_RTR,
       .path_mtu = route.mtu,
       .rq_psn = route.first_psn,
       .dest_qp_num = peer,
       .ah_attr = route.path,
       .max_dest_rd_atomic = 1,
       .min_rnr_timer = 12},  // 0.64 ms
      IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  // Seven tries of 67 ms give up on a dead path in half a second. A receiver that is only slow is waited for.
  modify(queue_pair,
         {.qp_state = IBV_QPS_RTS,
          .sq_psn = route.first_psn,
          .max_rd_atomic = 1,
          .timeout = 14,
          .retry_cnt = 6,
          .rnr_retry = 7},
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

void RailQueues::modify(ibv_qp* queue_pair, ibv_qp_attr attributes, int mask) const {
  if (const int error = ibv_modify_qp(queue_pair, &attributes, mask | IBV_QP_STATE)) {
    throw Unavailable("{} cannot connect a queue pair: {}", port_.name(), errno_text(error));
  }
}

int RailQueues::post_receive(uint32_t buffer) const {
  std::array targets{element(incoming(buffer), kBufferBytes), element(scratch(), kScratchBytes)};
  ibv_recv_wr request{.wr_id = buffer, .sg_list = targets.data(), .num_sge = targets.size()};
  ibv_recv_wr* refused = nullptr;
  return ibv_post_srq_recv(receives_.get(), &request, &refused);
}

int RailQueues::arm() const {
  // Destroying a completion queue blocks until each of its events is acknowledged.
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (ibv_get_cq_event(channel_.get(), &queue, &context) == 0) ibv_ack_cq_events(queue, 1);
  return ibv_req_notify_cq(completions(), 0);
}

}  // namespace afdlink
