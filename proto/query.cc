#include "afdlink/proto/query.h"

#include "afdlink/base/socket.h"
#include "afdlink/proto/channel.h"

namespace afdlink {
namespace {

template <typename Answer>
Answer query(Fd socket, const std::string& whom) {
  EventLoop loop;
  std::optional<Answer> answer;
  std::string failure = "no answer came in 5 s";
  Channel channel(
      loop, std::move(socket),
      [&](Message& message, auto&) {
        std::visit(Overloaded{[&](const Answer& given) { answer = given; },
                              [&](const Refusal& refusal) { failure = refusal.reason; }, kUnexpected},
                   std::as_const(message));
        loop.stop();
      },
      [&](const std::string& reason) {
        failure = reason;
        loop.stop();
      });
  const Ticker deadline(loop, 5s, [&] { loop.stop(); });
  channel.send(StatusQuery{});
  loop.run();
  if (!answer) throw Unavailable("cannot reach {}: {}", whom, failure);
  return *answer;
}

}  // namespace

Cluster query_scheduler(const std::string& address) {
  return query<Cluster>(dial_tcp(address), "the scheduler at " + address);
}

Traffic query_server(const std::string& socket_path) {
  return query<Traffic>(dial_unix(socket_path), "the server at " + socket_path);
}

}  // namespace afdlink
