// The thread that drives a rank's Attachment.
#pragma once

#include <mutex>
#include <thread>

#include "afdlink/client/attachment.h"
#include "afdlink/proto/socket_network.h"

namespace afdlink {

// Names the calling thread, and leaves the application's signals to its own threads.
void become_background_thread(const char* name);

class Background {
 public:
  // With a `network`, there is no thread: whoever gave it drives it.
  Background(Network* network, std::string socket, Claim claim, const OwnMemory& memory, Accelerator* accelerator);

  Attachment& attachment() { return attachment_; }
  void close();

  // A forked child shares this object's descriptors with its parent and has no such thread, so it leaves all of it
  // alone.
  struct Deleter {
    void operator()(Background* background) const;
  };

 private:
  void run();

  const pid_t pid_ = ::getpid();
  const std::unique_ptr<SocketNetwork> own_network_;
  Attachment attachment_;
  std::once_flag closed_;
  std::thread thread_;
};

}  // namespace afdlink
