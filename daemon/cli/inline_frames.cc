#include "afdlink/daemon/cli/inline_frames.h"

#include <sys/socket.h>

#include <climits>
#include <cstring>

#include "afdlink/proto/group.h"
#include "afdlink/proto/messages.h"

namespace afdlink::cli {
namespace {

using nlohmann::json;

struct Prefix {
  static constexpr uint32_t kMagic = 0x69646661;  // "afdi"

  uint32_t magic = kMagic;
  uint32_t text_bytes = 0;
  uint64_t payload_bytes = 0;
};

constexpr std::array kErrorNames{"InvalidArgument", "Timeout",      "PeerLost",
                                 "RemoteError",     "SpecMismatch", "Unavailable"};
constexpr uint32_t kMaxTextBytes = 4 << 20;
constexpr uint64_t kCopiedEnd = 32 << 10;

int64_t integer_of(const json& value, const char* name, int64_t low, int64_t high) {
  if (!value.is_number_integer() || (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX)) {
    throw InvalidArgument("{} must be an integer", name);
  }
  check_range(name, value.get<int64_t>(), low, high);
  return value.get<int64_t>();
}

uint64_t bytes_in(const Tensor& tensor) { return byte_size(tensor.dtype, tensor.shape).value_or(0); }

}  // namespace

// ---- Fields

Fields::Fields(const json& object, std::initializer_list<std::string_view> known) : object_(object) {
  if (!object.is_object()) throw InvalidArgument("an object was expected, not {}", object.type_name());
  for (auto field = object.begin(); field != object.end(); ++field) {
    if (std::ranges::find(known, field.key()) == known.end())
      throw InvalidArgument("there is no field '{}' here", field.key());
  }
}

const json* Fields::find(const char* key) const {
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

std::optional<int64_t> Fields::wide(const char* key) const {
  const json* value = find(key);
  return value != nullptr ? std::optional(integer_of(*value, key, 0, INT64_MAX)) : std::nullopt;
}

std::optional<int> Fields::integer(const char* key) const {
  const json* value = find(key);
  return value != nullptr ? std::optional<int>(integer_of(*value, key, INT_MIN, INT_MAX)) : std::nullopt;
}

std::optional<double> Fields::number(const char* key) const {
  const json* value = find(key);
  if (value != nullptr && !value->is_number()) throw InvalidArgument("{} must be a number", key);
  return value != nullptr ? std::optional(value->get<double>()) : std::nullopt;
}

std::optional<std::string> Fields::text(const char* key) const {
  const json* value = find(key);
  if (value != nullptr && !value->is_string()) throw InvalidArgument("{} must be a string", key);
  return value != nullptr ? std::optional(value->get<std::string>()) : std::nullopt;
}

const json& Fields::list(const char* key) const {
  static const json kEmpty = json::array();
  const json* value = find(key);
  if (value != nullptr && !value->is_array()) throw InvalidArgument("{} must be a list", key);
  return value != nullptr ? *value : kEmpty;
}

std::vector<int> integers_of(const json& list, const char* name) {
  if (!list.is_array()) throw InvalidArgument("{} must be a list", name);
  std::vector<int> values;
  for (const json& value : list) values.push_back(static_cast<int>(integer_of(value, name, INT_MIN, INT_MAX)));
  return values;
}

std::optional<std::vector<int>> Fields::integers(const char* key) const {
  const json* value = find(key);
  return value != nullptr ? std::optional(integers_of(*value, key)) : std::nullopt;
}

std::vector<Tensor> Fields::tensors() const {
  std::vector<Tensor> tensors;
  for (const json& entry : list("tensors")) {
    const Fields tensor(entry, {"dtype", "shape", "name"});
    if (tensor.find("shape") == nullptr) throw InvalidArgument("a tensor needs a shape");
    std::vector<int64_t> dims;
    for (const json& dim : tensor.list("shape")) dims.push_back(integer_of(dim, "a dimension", 0, INT64_MAX));
    tensors.push_back({nullptr, parse_dtype(tensor.text("dtype").value_or("")), Shape(dims)});
  }
  return tensors;
}

// ---- Reading

void InlineFrames::read(void* target, uint64_t bytes) {
  auto* next = static_cast<std::byte*>(target);
  while (bytes != 0) {
    if (buffered_.empty()) {
      const bool direct = next != nullptr && bytes >= buffer_.size();
      const ssize_t count =
          ::recv(socket_, direct ? next : buffer_.data(), direct ? bytes : buffer_.size(), direct ? MSG_WAITALL : 0);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) throw Disconnected("");
      if (direct) {
        next += count;
        bytes -= count;
        continue;
      }
      buffered_ = std::span(buffer_).first(count);
    }
    const uint64_t count = std::min(bytes, buffered_.size());
    if (next != nullptr) next = std::copy_n(buffered_.begin(), count, next);
    buffered_ = buffered_.subspan(count);
    bytes -= count;
  }
}

json InlineFrames::next_request() {
  read(nullptr, std::exchange(unread_, 0));
  Prefix prefix;
  read(&prefix, sizeof prefix);
  if (prefix.magic != Prefix::kMagic) throw Disconnected("a frame must start with the bytes afdi");
  if (prefix.text_bytes > kMaxTextBytes || prefix.payload_bytes > kMaxOutboxBytes) {
    throw Disconnected(
        fmt::format("a frame may have {} bytes of text and {} of tensors", kMaxTextBytes, kMaxOutboxBytes));
  }
  text_.resize(prefix.text_bytes);
  read(text_.data(), text_.size());
  unread_ = prefix.payload_bytes;
  try {
    return json::parse(text_, [](int depth, json::parse_event_t, json&) {
      check_range("a request's nesting", depth, 0, kMaxNesting);
      return true;
    });
  } catch (const json::exception& error) {
    throw InvalidArgument("the request is not JSON (error {})", error.id);
  }
}

void InlineFrames::expect_payload(std::span<const Tensor> tensors) const {
  uint64_t total = 0;
  for (const Tensor& tensor : tensors) {
    total = std::min(total + byte_size(tensor.dtype, tensor.shape).value_or(INT64_MAX), uint64_t{INT64_MAX});
  }
  if (total != unread_)
    throw InvalidArgument("the tensors have {} bytes, and the frame's payload has {}", total, unread_);
}

void InlineFrames::read_into(std::span<const MutableTensor> tensors) {
  for (const MutableTensor& tensor : tensors) {
    read(tensor.data, bytes_in(tensor));
    unread_ -= bytes_in(tensor);
  }
}

// ---- Writing

json InlineFrames::add(const Tensor& tensor) {
  if (bytes_in(tensor) != 0) pieces_.emplace_back(static_cast<const std::byte*>(tensor.data), bytes_in(tensor));
  json entry = json::object();
  entry["dtype"] = to_string(tensor.dtype);
  entry["shape"] = json::array_t(tensor.shape.dims().begin(), tensor.shape.dims().end());
  return entry;
}

void InlineFrames::frame(const json& reply) {
  // A client may be writing still, and not reading, so a long reply could block both.
  read(nullptr, std::exchange(unread_, 0));
  text_.assign(sizeof(Prefix), 0);
  text_ += reply.dump(-1, ' ', false, json::error_handler_t::replace);
  Prefix prefix{.text_bytes = static_cast<uint32_t>(text_.size() - sizeof(Prefix))};
  for (const auto& piece : std::span(pieces_).subspan(1)) prefix.payload_bytes += piece.size();
  std::memcpy(text_.data(), &prefix, sizeof prefix);
  pieces_[0] = std::as_bytes(std::span(text_));
}

void InlineFrames::write(std::span<std::span<const std::byte>> pieces) const {
  while (!pieces.empty()) {
    std::array<iovec, 64> vectors;
    const size_t count = std::min(pieces.size(), vectors.size());
    for (size_t i = 0; i < count; ++i) vectors[i] = {const_cast<std::byte*>(pieces[i].data()), pieces[i].size()};
    const msghdr message{.msg_iov = vectors.data(), .msg_iovlen = count};
    const ssize_t result = ::sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (result < 0 && errno != EINTR) throw Disconnected("");
    auto sent = static_cast<size_t>(std::max<ssize_t>(result, 0));
    for (; !pieces.empty() && sent >= pieces[0].size(); pieces = pieces.subspan(1)) sent -= pieces[0].size();
    if (sent != 0) pieces[0] = pieces[0].subspan(sent);
  }
}

void InlineFrames::reply(const json& reply) {
  frame(reply);
  write(pieces_);
  pieces_.resize(1);
}

void InlineFrames::begin_reply(const json& reply) {
  frame(reply);
  uint64_t total = 0;
  for (const auto& piece : pieces_) total += piece.size();
  uint64_t ahead = total - std::min(total, kCopiedEnd);
  sent_some_ = ahead != 0;
  end_.clear();
  for (auto& piece : pieces_) {
    const uint64_t own = std::min(ahead, piece.size());
    end_.insert(end_.end(), piece.begin() + static_cast<ptrdiff_t>(own), piece.end());
    piece = piece.first(own);
    ahead -= own;
  }
  if (sent_some_) write(pieces_);
  pieces_.resize(1);
}

void InlineFrames::finish_reply() {
  std::array pieces{std::span<const std::byte>(end_)};
  write(pieces);
  sent_some_ = false;
}

void InlineFrames::refuse(const Error& error) {
  if (sent_some_) throw Disconnected("");
  pieces_.resize(1);
  reply({{"error", kErrorNames.at(static_cast<size_t>(error.code()))}, {"message", error.what()}});
}

void InlineFrames::refuse_connection(int socket, const Error& error) noexcept try {
  InlineFrames(socket).refuse(error);
} catch (const std::exception&) {  // It has gone already.
}

}  // namespace afdlink::cli
