// A Transport that does the worst that the interface allows. A write's pieces are read from its source late and in any
// order, land later still, and go on landing after their sender has died, until the receiver destroys its end.
#pragma once

#include <map>

#include "afdlink/base/memory.h"
#include "afdlink/transport/transport.h"
#include "faults/simulated_network.h"

namespace afdlink::test {

class SimulatedTransport final : public Transport {
 public:
  explicit SimulatedTransport(Random& random);
  ~SimulatedTransport() override;

  std::string name() const override { return "simulated"; }
  std::vector<Rail> rails() const override { return {{name()}}; }
  std::unique_ptr<Connection> offer(RailMask rails) override;
  std::unique_ptr<Connection> answer(const std::string& offer) override;

  // Moves one piece, on a wire chosen at random. Returns false if nothing can move.
  bool step();
  // One connection fails. What it had sent is stuck on the way, and trickles in much later.
  void break_a_connection();
  // One connection sends nothing more, and never says so.
  void stall_a_connection();

 private:
  struct Wire;
  class SimulatedRegion;
  class SimulatedConnection;

  std::unique_ptr<Region> add_host_region(int fd, uint64_t bytes, Region::Use use, RailMask near) override;
  bool move_piece(Wire& wire);

  Random& random_;
  uint64_t next_id_ = 1;
  std::map<uint64_t, std::weak_ptr<Mapping>> regions_;
  std::map<std::string, SimulatedConnection*> offers_;
  std::vector<std::shared_ptr<Wire>> wires_;
};

}  // namespace afdlink::test
