#include "afdlink/transport/verbs/transport.h"

#include "afdlink/transport/verbs/connection.h"

namespace afdlink {
namespace {

class VerbsTransport final : public Transport {
 public:
  explicit VerbsTransport(const std::string& interface) : port_(interface) {}

  std::string name() const override { return "verbs"; }
  std::string description() const override { return "verbs on " + port_.description(); }

  // Registering needs a writable mapping even for a source.
  std::unique_ptr<Region> add_region(int fd, uint64_t bytes, Region::Use use) override {
    return std::make_unique<VerbsRegion>(port_, Mapping(fd, 0, bytes, Access::kWrite), use);
  }

  std::unique_ptr<Connection> offer() override { return std::make_unique<VerbsConnection>(port_); }

  std::unique_ptr<Connection> answer(const std::string& offer) override {
    std::unique_ptr<Connection> connection = this->offer();
    connection->confirm(offer);
    return connection;
  }

 private:
  Port port_;
};

}  // namespace

std::unique_ptr<Transport> open_verbs(const std::string& interface) {
  return std::make_unique<VerbsTransport>(interface);
}

}  // namespace afdlink
