#include "afdlink/transport/verbs/transport.h"

#include "afdlink/base/bits.h"
#include "afdlink/transport/verbs/connection.h"

namespace afdlink {
namespace {

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(const TransportOptions& options) : options_(options) {
    const std::vector<PortInfo> found = find_rdma_ports();
    for (const auto& [index, interface] : choose_ports(found, options.interfaces)) {
      ports_.push_back(std::make_unique<Port>(found[index], interface, options.verbs.gid_index));
      pci_.push_back(found[index].pci);
      cpus_.push_back(topology_.cpus_near(pci_.back()));
    }
    troubles_.resize(ports_.size());
    judge_ports();
  }

  std::string name() const override { return "verbs"; }
  RailMask working_rails() const override { return working_; }
  RailMask nearest(const Locality& locality) const override { return topology_.nearest(pci_, locality); }

  std::vector<Rail> rails() const override {
    std::vector<Rail> rails;
    for (size_t rail = 0; rail < ports_.size(); ++rail) {
      const Port::Counters& counters = ports_[rail]->counters();
      rails.push_back({ports_[rail]->name(), troubles_[rail], cpus_[rail], counters.bytes, counters.work_requests,
                       counters.doorbells, counters.flushes});
    }
    return rails;
  }

  void maintain() override {
    for (const auto& port : ports_) {
      const std::vector<std::string> events = port->take_events();
      for (const std::string& event : events) options_.warn(fmt::format("{} reports: {}", port->name(), event));
      if (events.empty()) continue;
      port->refresh();
      judge_ports();
    }
  }

  std::unique_ptr<Connection> offer(RailMask rails) override {
    std::unique_ptr<VerbsConnection> connection = create(rails);
    connection->offer();
    return connection;
  }

  std::unique_ptr<Connection> answer(const std::string& offer) override {
    std::unique_ptr<VerbsConnection> connection = create(kAllRails);
    connection->answer(offer);
    return connection;
  }

 private:
  using Kind = VerbsRegion::Kind;

  std::unique_ptr<Region> add_host_region(int memfd, uint64_t bytes, Region::Use use, RailMask near) override {
    const Kind kind = options_.verbs.flush_host_memory ? Kind::kFlushedHost : Kind::kHost;
    return std::make_unique<VerbsRegion>(ports_, memfd, bytes, use, kind, near);
  }

  std::unique_ptr<Region> add_device_region(int dma_buf, uint64_t bytes, Region::Use use, RailMask near) override {
    return std::make_unique<VerbsRegion>(ports_, dma_buf, bytes, use, Kind::kDevice, near);
  }

  std::unique_ptr<VerbsConnection> create(RailMask rails) {
    maintain();
    std::vector<std::string> troubles(ports_.size());
    for (int rail = 0; rail < std::ssize(ports_); ++rail) {
      if (!troubles_[rail].empty()) troubles[rail] = ports_[rail]->name() + " " + troubles_[rail];
    }
    return std::make_unique<VerbsConnection>(ports_, options_.verbs, rails & working_, std::move(troubles));
  }

  void judge_ports() {
    std::vector<PortInfo> infos;
    for (const auto& port : ports_) infos.push_back(port->info());
    const auto before = std::exchange(troubles_, port_troubles(infos, !options_.interfaces.empty()));
    working_ = 0;
    for (int rail = 0; rail < std::ssize(ports_); ++rail) {
      if (troubles_[rail].empty()) {
        working_ |= bit(rail);
      } else if (troubles_[rail] != before[rail]) {
        options_.warn(
            fmt::format("{} {}, and carries nothing while that lasts", ports_[rail]->name(), troubles_[rail]));
      }
    }
  }

  const TransportOptions options_;
  const Topology topology_{Topology::Detail::kDevices};
  Ports ports_;
  std::vector<std::string> pci_;  // These three are by rail.
  std::vector<std::string> cpus_;
  std::vector<std::string> troubles_;
  RailMask working_ = 0;
};

}  // namespace

std::unique_ptr<Transport> open_verbs(const TransportOptions& options) {
  return std::make_unique<VerbsTransport>(options);
}

}  // namespace afdlink
