// The frames of the inline socket API (docs/socket.md): a prefix, a JSON object, and the bytes of its tensors.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "afdlink/base/fd.h"
#include "afdlink/proto/tensor.h"

namespace afdlink::cli {

inline constexpr int kInlineVersion = 1;

// A request's fields. Each call throws InvalidArgument, naming the field, if it is of another type.
class Fields {
 public:
  // Refuses anything but an object whose keys are all `known`.
  Fields(const nlohmann::json& object, std::initializer_list<std::string_view> known);

  // A field that is null counts as absent.
  const nlohmann::json* find(const char* key) const;
  std::optional<int64_t> wide(const char* key) const;
  std::optional<int> integer(const char* key) const;
  std::optional<double> number(const char* key) const;
  std::optional<std::string> text(const char* key) const;
  std::optional<std::vector<int>> integers(const char* key) const;
  const nlohmann::json& list(const char* key) const;  // Empty if it is absent.
  std::vector<Tensor> tensors() const;                // Without data.

 private:
  const nlohmann::json& object_;
};

std::vector<int> integers_of(const nlohmann::json& list, const char* name);

// The connection is of no more use. The message, if there is one, is for the client.
struct Disconnected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A blocking connection. Whatever goes wrong with one request, the next is read from the right place.
class InlineFrames {
 public:
  explicit InlineFrames(int socket) : socket_(socket) {}

  // Skips what is left of the last request. Throws InvalidArgument if this one's text is not JSON.
  nlohmann::json next_request();
  // Throws InvalidArgument unless these are exactly the request's payload.
  void expect_payload(std::span<const Tensor> tensors) const;
  void read_into(std::span<const MutableTensor> tensors);

  // Describes the tensor, and adds its bytes to the reply that is being made.
  nlohmann::json add(const Tensor& tensor);
  // Sends all but the reply's end, which is copied. After that its tensors are no longer read.
  void begin_reply(const nlohmann::json& reply);
  void finish_reply();
  void reply(const nlohmann::json& reply);
  // Answers with an error in place of the reply. If some of that has been sent, it throws Disconnected.
  void refuse(const Error& error);
  static void refuse_connection(int socket, const Error& error) noexcept;

 private:
  void read(void* target, uint64_t bytes);
  void frame(const nlohmann::json& reply);
  void write(std::span<std::span<const std::byte>> pieces) const;

  int socket_;
  std::array<std::byte, 32 << 10> buffer_;
  std::span<const std::byte> buffered_;
  uint64_t unread_ = 0;  // Of the request's payload.
  std::string text_;
  std::vector<std::span<const std::byte>> pieces_{1};  // The first is the prefix and the text.
  std::vector<std::byte> end_;
  bool sent_some_ = false;
};

}  // namespace afdlink::cli
