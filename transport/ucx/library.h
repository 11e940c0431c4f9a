// UCX, loaded on first use. Loading it takes over signals and patches the allocator's system calls, which no process
// should suffer unless it asks for this transport.
#pragma once

#include <ucp/api/ucp.h>

#include <memory>

namespace afdlink {

#define AFDLINK_UCX_FUNCTIONS(F)    \
  F(ucp_config_read)                \
  F(ucp_config_modify)              \
  F(ucp_config_release)             \
  F(ucp_init_version)               \
  F(ucp_cleanup)                    \
  F(ucp_mem_map)                    \
  F(ucp_mem_unmap)                  \
  F(ucp_rkey_pack)                  \
  F(ucp_rkey_buffer_release)        \
  F(ucp_worker_create)              \
  F(ucp_worker_destroy)             \
  F(ucp_worker_get_address)         \
  F(ucp_worker_release_address)     \
  F(ucp_worker_get_efd)             \
  F(ucp_worker_arm)                 \
  F(ucp_worker_progress)            \
  F(ucp_worker_set_am_recv_handler) \
  F(ucp_ep_create)                  \
  F(ucp_ep_close_nbx)               \
  F(ucp_ep_rkey_unpack)             \
  F(ucp_rkey_destroy)               \
  F(ucp_put_nbx)                    \
  F(ucp_ep_flush_nbx) F(ucp_am_send_nbx) F(ucp_request_check_status) F(ucp_request_free) F(ucs_status_string)

struct Ucx {
#define AFDLINK_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses): a member's name
  AFDLINK_UCX_FUNCTIONS(AFDLINK_DECLARE)
#undef AFDLINK_DECLARE
};

// Throws Unavailable if the library is not installed.
const Ucx& ucx();

// Throws Unavailable("UCX cannot <action>: <status>") unless it is UCS_OK.
void check_ucx(ucs_status_t status, const char* action);

template <auto Destroy>
struct UcxDeleter {
  void operator()(auto* object) const { (ucx().*Destroy)(object); }
};
template <typename T, auto Destroy>
using UcxHandle = std::unique_ptr<T, UcxDeleter<Destroy>>;

}  // namespace afdlink
