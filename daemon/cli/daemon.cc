#include "afdlink/daemon/cli/daemon.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>

#include <csignal>

#include "afdlink/daemon/cli/service.h"

namespace afdlink::cli {
namespace {

class SyslogPriority final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/, spdlog::memory_buf_t& line) override {
    line.push_back(std::string_view("7764326").at(message.level));  // From trace to off.
  }
  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<SyslogPriority>(); }
};

}  // namespace

void start_daemon(const DaemonFlags& flags, const std::string& name) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(name));
  if (stderr_is_journal()) {  // Which adds the time and the unit itself.
    auto formatter = std::make_unique<spdlog::pattern_formatter>();
    formatter->add_flag<SyslogPriority>('*').set_pattern("<%*>%v");
    spdlog::set_formatter(std::move(formatter));
  }
  spdlog::set_level(spdlog::level::from_str(flags.log_level));
  (void)std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {  // Each mirror takes two descriptors.
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }

  prepare_runtime_dir(flags.runtime_dir);
}

CpuClaim claim_cores(const DaemonFlags& flags, CpuRequest request) {
  request.runtime_dir = flags.runtime_dir;
  request.cpus = flags.cpus;
  CpuClaim claim(request, allowed_cores());
  if (claim.cores().empty()) {
    spdlog::warn("every core is claimed by another afdlink daemon; running without one");
  } else {
    spdlog::info("claimed CPU {}", format_cpu_list(claim.cpus()));
  }
  pin_this_thread(claim.cpus());
  return claim;
}

std::function<void(const std::string&)> bounded_warnings() {
  static constexpr int kBurst = 10;
  static constexpr Nanos kPerLine = 5s;
  struct State {
    Nanos paid_until{};
    int64_t left_out = 0;
  };
  return [state = std::make_shared<State>()](const std::string& text) {
    if (state->paid_until > now() + (kBurst - 1) * kPerLine) return void(++state->left_out);
    state->paid_until = std::max(state->paid_until, now()) + kPerLine;
    const int64_t left_out = std::exchange(state->left_out, 0);
    spdlog::warn("{}{}", text, left_out == 0 ? "" : fmt::format(" (and {} more such lines were left out)", left_out));
  };
}

void announce_listening(const std::string& address) {
  fmt::print("listening on {}\n", address);
  (void)std::fflush(stdout);
}

}  // namespace afdlink::cli
