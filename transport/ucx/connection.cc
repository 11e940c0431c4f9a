#include "afdlink/transport/ucx/connection.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "afdlink/base/clock.h"
#include "afdlink/base/random.h"

namespace afdlink {

// ---- Set-up

UcxRegion::UcxRegion(ucp_context_h context, int fd, uint64_t bytes, Use use)
    : context_(context), mapping_(fd, 0, bytes, Access::kWrite) {  // Registering needs that even for a source.
  const ucp_mem_map_params_t parameters{
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
      .address = data(),
      .length = bytes,
      .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE |
              (use == Use::kTarget ? unsigned{UCP_MEM_MAP_PROT_REMOTE_WRITE} : 0)};
  check_ucx(ucx().ucp_mem_map(context, &parameters, &memory_), fmt::format("register {} bytes", bytes).c_str());
}

RegionKey UcxRegion::key() const {
  void* packed = nullptr;
  size_t bytes = 0;
  check_ucx(ucx().ucp_rkey_pack(context_, memory_, &packed, &bytes), "pack a key");
  const UcxHandle<void, &Ucx::ucp_rkey_buffer_release> owner(packed);
  const Extent extent{reinterpret_cast<uintptr_t>(data()), mapping_.size()};
  RegionKey key(sizeof extent + bytes);
  std::memcpy(key.data(), &extent, sizeof extent);
  std::memcpy(key.data() + sizeof extent, packed, bytes);
  return key;
}

UcxConnection::UcxConnection(ucp_context_h context) : token_(random_id()) {
  const ucp_worker_params_t parameters{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                       .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  check_ucx(ucx_.ucp_worker_create(context, &parameters, &worker), "create a worker");
  worker_.reset(worker);
  check_ucx(ucx_.ucp_worker_get_efd(worker, &wake_fd_), "make a wake-up descriptor");
  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .cb =
          [](void* self, const void*, size_t, void* data, size_t bytes, const ucp_am_recv_param_t* how) {
            if ((how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
              static_cast<UcxConnection*>(self)->receive({static_cast<const std::byte*>(data), bytes});
            }
            return UCS_OK;
          },
      .arg = this};
  check_ucx(ucx_.ucp_worker_set_am_recv_handler(worker, &handler), "receive messages");
}

UcxConnection::~UcxConnection() {
  if (endpoint_ == nullptr) return;
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  Request closing = started(ucx_.ucp_ep_close_nbx(endpoint_, &force));
  for (const Nanos deadline = now() + 100ms; closing && now() < deadline; completed(closing)) {
    ucx_.ucp_worker_progress(worker_.get());
  }
}

std::string UcxConnection::address() const {
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  check_ucx(ucx_.ucp_worker_get_address(worker_.get(), &address, &bytes), "tell a worker's address");
  std::string text =
      fmt::format("{} {}", token_, fmt::join(std::span(reinterpret_cast<const uint8_t*>(address), bytes), " "));
  ucx_.ucp_worker_release_address(worker_.get(), address);
  return text;
}

void UcxConnection::confirm(const std::string& answer) {
  std::istringstream fields(answer);
  std::vector<uint8_t> address;
  fields >> peer_token_;
  for (unsigned byte = 0; fields >> byte;) address.push_back(byte);
  if (address.empty() || !fields.eof()) throw InvalidArgument("the peer's UCX address is malformed");
  const ucp_ep_params_t parameters{
      .field_mask =
          UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {
          [](void* self, ucp_ep_h, ucs_status_t status) { static_cast<UcxConnection*>(self)->check(status); }, this}};
  check_ucx(ucx_.ucp_ep_create(worker_.get(), &parameters, &endpoint_), "reach the peer");
}

// ---- Data path

bool UcxConnection::write(const Write& write) {
  if (failed() || unfinished() == kMaxWrites) return false;
  Outgoing& outgoing = queue_[writes_started() % kMaxWrites];
  if (!write.ranges.empty()) put_ranges(write, outgoing);
  if (failed()) return false;
  outgoing.message.token = peer_token_;
  outgoing.message.number = writes_started();
  std::ranges::copy(write.header, outgoing.message.header.begin());
  outgoing.message_bytes = offsetof(Message, header) + write.header.size();
  start_write();
  advance();
  return true;
}

void UcxConnection::put_ranges(const Write& write, Outgoing& outgoing) {
  UcxRegion::Extent target;
  if (write.target_key.size() <= sizeof target) return fail("the key of a write's target is malformed");
  std::memcpy(&target, write.target_key.data(), sizeof target);
  ucp_rkey_h key = nullptr;
  check(ucx_.ucp_ep_rkey_unpack(endpoint_, &write.target_key[sizeof target], &key));
  if (failed()) return;
  outgoing.key.reset(key);

  const auto* source = static_cast<const UcxRegion*>(write.source);
  const ucp_request_param_t registered{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = source->memory()};
  for (const Range& range : write.ranges) {
    // Where UCX places the bytes in software, the receiver checks nothing.
    if (!range.lies_within(write.target_base, target.bytes)) return fail("a write lies outside its target");
    started(ucx_.ucp_put_nbx(endpoint_, source->data() + write.source_base + range.offset, range.bytes,
                             target.address + write.target_base + range.offset, key, &registered));
  }
  const ucp_request_param_t plain{};
  outgoing.request = started(ucx_.ucp_ep_flush_nbx(endpoint_, &plain));
}

bool UcxConnection::poll(Receiver& receiver) {
  if (failed()) return false;
  receiver_ = &receiver;
  const bool progress = ucx_.ucp_worker_progress(worker_.get()) != 0;
  receiver_ = nullptr;
  const bool advanced = advance();
  return std::exchange(stay_awake_, false) || progress || advanced;
}

bool UcxConnection::advance() {
  const uint64_t before = announced_ + writes_finished();
  for (; announced_ != writes_started() && completed(queue_[announced_ % kMaxWrites].request); ++announced_) {
    Outgoing& outgoing = queue_[announced_ % kMaxWrites];
    outgoing.key.reset();
    const ucp_request_param_t eager{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER};
    outgoing.request =
        started(ucx_.ucp_am_send_nbx(endpoint_, 0, nullptr, 0, &outgoing.message, outgoing.message_bytes, &eager));
  }
  while (writes_finished() != announced_ && completed(queue_[writes_finished() % kMaxWrites].request)) finish_write();
  return announced_ + writes_finished() != before;
}

void UcxConnection::receive(std::span<const std::byte> message) {
  if (receiver_ == nullptr || failed()) return;
  const std::array<uint64_t, 2> expected{token_, received_++};
  if (message.size() < sizeof expected || message.size() > sizeof(Message) ||
      std::memcmp(message.data(), expected.data(), sizeof expected) != 0) {
    return fail("a message came out of turn, or without the link's token");
  }
  receiver_->on_header(message.subspan(sizeof expected));
}

void UcxConnection::arm() {
  const ucs_status_t status = ucx_.ucp_worker_arm(worker_.get());
  stay_awake_ = status == UCS_ERR_BUSY;
  if (!stay_awake_) check(status);
}

UcxConnection::Request UcxConnection::started(ucs_status_ptr_t result) {
  if (UCS_PTR_IS_ERR(result)) check(UCS_PTR_STATUS(result));
  return Request(UCS_PTR_IS_PTR(result) ? result : nullptr);
}

bool UcxConnection::completed(Request& request) {
  const ucs_status_t status = request ? ucx_.ucp_request_check_status(request.get()) : UCS_OK;
  if (status == UCS_INPROGRESS) return false;
  request.reset();
  check(status);
  return !failed();
}

void UcxConnection::check(ucs_status_t status) {
  if (status != UCS_OK) fail(fmt::format("UCX reports: {}", ucx_.ucs_status_string(status)));
}

}  // namespace afdlink
