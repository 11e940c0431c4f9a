#include "afdlink/transport/ucx/transport.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "afdlink/transport/ucx/connection.h"

namespace afdlink {
namespace {

class UcxTransport final : public Transport {
 public:
  explicit UcxTransport(const TransportOptions& options)
      : devices_(fmt::to_string(fmt::join(options.interfaces, ","))) {
    ucp_config_t* raw = nullptr;
    check_ucx(ucx().ucp_config_read(nullptr, nullptr, &raw), "read its settings");
    const UcxHandle<ucp_config_t, &Ucx::ucp_config_release> config(raw);
    if (!devices_.empty()) check_ucx(ucx().ucp_config_modify(raw, "NET_DEVICES", devices_.c_str()), "take --interface");
    const ucp_params_t parameters{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                                  .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                                  .mt_workers_shared = 1};
    ucp_context_h context = nullptr;
    check_ucx(ucx().ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, raw, &context), "start");
    context_.reset(context);
  }

  std::string name() const override { return "ucx"; }
  std::vector<Rail> rails() const override { return {{devices_.empty() ? "any device" : devices_}}; }

  std::unique_ptr<Connection> offer(RailMask /*rails*/) override {
    return std::make_unique<UcxConnection>(context_.get());
  }

  std::unique_ptr<Connection> answer(const std::string& offer) override {
    std::unique_ptr<Connection> connection = this->offer(kAllRails);
    connection->confirm(offer);
    return connection;
  }

 private:
  std::unique_ptr<Region> add_host_region(int memfd, uint64_t bytes, Region::Use use, RailMask /*near*/) override {
    return std::make_unique<UcxRegion>(context_.get(), memfd, bytes, use);
  }

  const std::string devices_;
  UcxHandle<ucp_context, &Ucx::ucp_cleanup> context_;
};

}  // namespace

std::unique_ptr<Transport> open_ucx(const TransportOptions& options) { return std::make_unique<UcxTransport>(options); }

}  // namespace afdlink
