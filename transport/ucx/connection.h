// A UCP worker with one endpoint. A write is a put for each range, a flush, and once that has completed an active
// message with the header. Having the worker to itself is what lets a connection's end stop whatever is still arriving.
#pragma once

#include <array>

#include "afdlink/base/memory.h"
#include "afdlink/transport/transport.h"
#include "afdlink/transport/ucx/library.h"

namespace afdlink {

class UcxRegion final : public Region {
 public:
  // A key is this, and then UCX's own.
  struct Extent {
    uint64_t address = 0;
    uint64_t bytes = 0;
  };

  UcxRegion(ucp_context_h context, int fd, uint64_t bytes, Use use);
  ~UcxRegion() override { ucx().ucp_mem_unmap(context_, memory_); }

  RegionKey key() const override;
  std::byte* data() const { return mapping_.data(); }
  ucp_mem_h memory() const { return memory_; }

 private:
  ucp_context_h context_;
  Mapping mapping_;
  ucp_mem_h memory_ = nullptr;
};

class UcxConnection final : public Connection {
 public:
  explicit UcxConnection(ucp_context_h context);
  ~UcxConnection() override;

  std::string address() const override;
  void confirm(const std::string& answer) override;

  bool write(const Write& write) override;
  bool poll(Receiver& receiver) override;
  int wake_fd() const override { return wake_fd_; }
  void arm() override;

 private:
  static constexpr size_t kMaxWrites = 128;  // Unfinished ones.
  using Request = UcxHandle<void, &Ucx::ucp_request_free>;

  struct Message {
    uint64_t token;  // The receiver's.
    uint64_t number;
    std::array<std::byte, kMaxHeaderBytes> header;
  };
  struct Outgoing {
    UcxHandle<ucp_rkey, &Ucx::ucp_rkey_destroy> key;
    Request request;  // The flush, and then the message. Null once it has completed.
    size_t message_bytes;
    Message message;
  };

  void put_ranges(const Write& write, Outgoing& outgoing);
  bool advance();
  void receive(std::span<const std::byte> message);
  Request started(ucs_status_ptr_t result);
  bool completed(Request& request);
  void check(ucs_status_t status);

  const Ucx& ucx_ = ucx();
  const uint64_t token_;
  uint64_t peer_token_ = 0;
  UcxHandle<ucp_worker, &Ucx::ucp_worker_destroy> worker_;
  ucp_ep_h endpoint_ = nullptr;
  int wake_fd_ = -1;
  bool stay_awake_ = false;

  std::array<Outgoing, kMaxWrites> queue_;
  uint64_t announced_ = 0;  // Writes whose message has been sent.
  uint64_t received_ = 0;
  Receiver* receiver_ = nullptr;  // During `poll`.
};

}  // namespace afdlink
