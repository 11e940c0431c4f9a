// The dense round trip with UCX's tagged send and receive. UCX_TLS chooses its transports.
#include <poll.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>

#include "afdlink/base/socket.h"
#include "harness.h"

namespace afdlink::bench {
namespace {

void check(ucs_status_t status) {
  if (status != UCS_OK) throw Unavailable("UCX failed: {}", ucs_status_string(status));
}

// It lives until the process exits.
class Endpoint {
 public:
  explicit Endpoint(int socket) {
    const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context = nullptr;
    check(ucp_init(&parameters, nullptr, &context));
    const ucp_worker_params_t worker{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                     .thread_mode = UCS_THREAD_MODE_SINGLE};
    check(ucp_worker_create(context, &worker, &worker_));

    ucp_address_t* address = nullptr;
    size_t bytes = 0;
    check(ucp_worker_get_address(worker_, &address, &bytes));
    std::vector<char> peer(1 << 16);
    checked(::send(socket, address, bytes, 0), "send an address");
    checked(::recv(socket, peer.data(), peer.size(), 0), "receive an address");
    const ucp_ep_params_t endpoint{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                   .address = reinterpret_cast<ucp_address_t*>(peer.data())};
    check(ucp_ep_create(worker_, &endpoint, &endpoint_));
  }

  void send(const Mapping& memory) {
    dirty(memory.data(), memory.size());
    complete(ucp_tag_send_nbx(endpoint_, memory.data(), memory.size(), 1, &plain_));
  }

  void receive(const Mapping& memory) {
    complete(ucp_tag_recv_nbx(worker_, memory.data(), memory.size(), 1, ~ucp_tag_t{0}, &plain_));
    touch(memory.data(), memory.size());
  }

 private:
  void complete(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request));
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker_);
    check(ucp_request_check_status(request));
    ucp_request_free(request);
  }

  ucp_worker_h worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_request_param_t plain_{};
};

void dense(const Run& run) {
  std::array<int, 2> sockets{};
  checked(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()), "create a socket pair");
  run_sides(
      [&] {
        Endpoint endpoint(sockets[0]);
        const Mapping request = buffer(run.request_bytes);
        const Mapping reply = buffer(run.reply_bytes);
        run.measure([&] {
          endpoint.send(request);
          endpoint.receive(reply);
        });
        ::shutdown(sockets[0], SHUT_WR);
      },
      [&] {
        Endpoint endpoint(sockets[1]);
        const Mapping request = buffer(run.request_bytes);
        const Mapping reply = buffer(run.reply_bytes);
        run.repeat([&] {
          endpoint.receive(request);
          endpoint.send(reply);
        });
        await_fd(sockets[1], POLLIN, 10s);  // Its memory must outlast the other side's last read.
      });
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) { afdlink::bench::dense({argc, argv}); }
