#include "afdlink/client/background.h"

#include <csignal>

namespace afdlink {

void become_background_thread(const char* name) {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), name);
}

Background::Background(Network* network, std::string socket, Claim claim, const OwnMemory& memory,
                       Accelerator* accelerator)
    : own_network_(network != nullptr ? nullptr : std::make_unique<SocketNetwork>()),
      attachment_(network != nullptr ? *network : *own_network_, std::move(socket), std::move(claim), memory,
                  accelerator) {
  if (own_network_) thread_ = std::thread([this] { run(); });
}

void Background::run() {
  become_background_thread("afdlink-rank");
  try {
    own_network_->loop().run();
  } catch (const std::exception& error) {
    attachment_.end(Attachment::State::kRefused, ErrorCode::kUnavailable, error.what());
  }
  attachment_.hang_up();
}

void Background::close() {
  if (pid_ != ::getpid()) return;
  std::call_once(closed_, [this] {
    attachment_.end(Attachment::State::kClosed, ErrorCode::kUnavailable, "it is closed");
    if (!own_network_) return attachment_.hang_up();
    own_network_->loop().stop();
    thread_.join();
  });
}

void Background::Deleter::operator()(Background* background) const {
  if (background->pid_ != ::getpid()) return;
  background->close();
  delete background;
}

}  // namespace afdlink
