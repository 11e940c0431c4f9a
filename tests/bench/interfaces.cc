// What each interface, layout and format costs; see interfaces.py. The extra arguments start with a server's socket.
#include <afdlink/afdlink.h>
#include <sys/socket.h>

#include "afdlink/base/socket.h"
#include "afdlink/daemon/cli/workload.h"
#include "harness.h"

namespace afdlink::bench {
namespace {

// ---- Both roles on one thread, so that only the calls themselves are timed

struct Inputs {
  explicit Inputs(const Run& run)
      : group(run.routed_group()), tokens(group, run.tokens, 1), outputs(expert_outputs(group)) {}

  Group group;
  workload::Tokens tokens;
  Mapping outputs;
  Mapping result = buffer(tokens.values.size());
  Mapping rows = buffer(outputs.size());
  Mapping scales = buffer(outputs.size() / 32);
};

void through_cpp(const Run& run, bool routed) {
  Inputs in(run);
  Attention attention(in.group, 0, {.socket = run.arguments.at(3)});
  Ffn ffn(in.group, 0, {{.socket = run.arguments.at(3)}});
  attention.wait_ready();
  const std::array<Tensor, 1> dense{in.tokens.x()};
  run.measure([&] {
    const Handle handle = routed ? attention.dispatch(in.tokens.x(), in.tokens.topk_ids(), in.tokens.topk_weights())
                                 : attention.send(dense);
    Batch batch = ffn.receive({.gather = false});
    if (!routed) {
      ffn.respond(batch, std::array{RankTensors{0, dense}});
      attention.wait(handle);
      return;
    }
    batch.gather({in.rows.data(), kFp8E4m3, {batch.rows(), run.hidden}},
                 MutableTensor{in.scales.data(), kFloat32, {batch.rows(), run.hidden / 128}});
    ffn.respond(batch, {in.outputs.data(), kBfloat16, {batch.rows(), run.hidden}});
    attention.combine(handle, {in.result.data(), kBfloat16, {run.tokens, run.hidden}});
  });
}

void through_c(const Run& run, bool routed) {
  const auto check = [](afdlink_status status) {
    if (status != AFDLINK_OK) throw Unavailable("{}", afdlink_error());
  };
  Inputs in(run);
  afdlink_group group = AFDLINK_GROUP_INIT;
  group.name = "bench", group.hidden = run.hidden, group.max_tokens = run.tokens, group.stages = 1;
  group.experts = in.tokens.experts, group.topk = in.tokens.topk, group.wire = "fp8_e4m3";
  afdlink_options options = AFDLINK_OPTIONS_INIT;
  options.socket = run.arguments.at(3).c_str();
  afdlink_rank *attention = nullptr, *ffn = nullptr;
  check(afdlink_attention_open(&group, 0, &options, &attention));
  check(afdlink_ffn_open(&group, 0, &options, &ffn));
  check(afdlink_wait_ready(attention, AFDLINK_DEFAULT));

  const int64_t rows = int64_t{run.tokens} * group.topk;
  const afdlink_message dense{0, 1, {{in.tokens.values.data(), AFDLINK_BFLOAT16, 2, {run.tokens, run.hidden}}}};
  const afdlink_tensor ids{in.tokens.ids.data(), AFDLINK_INT32, 2, {run.tokens, group.topk}};
  const afdlink_tensor weights{in.tokens.weights.data(), AFDLINK_FLOAT32, 2, {run.tokens, group.topk}};
  const afdlink_tensor y{in.outputs.data(), AFDLINK_BFLOAT16, 2, {rows, run.hidden}};
  const afdlink_tensor out{in.result.data(), AFDLINK_BFLOAT16, 2, {run.tokens, run.hidden}};
  afdlink_destination place = AFDLINK_DESTINATION_INIT;
  place.tokens = {in.rows.data(), AFDLINK_FLOAT8_E4M3, 2, {rows, run.hidden}};
  place.scales = {in.scales.data(), AFDLINK_FLOAT32, 2, {rows, run.hidden / 128}};
  run.measure([&] {
    check(routed ? afdlink_dispatch(attention, nullptr, 0, 0, dense.tensors, &ids, &weights, nullptr)
                 : afdlink_send(attention, nullptr, 0, 0, dense.tensors, 1, nullptr, AFDLINK_DEFAULT));
    afdlink_batch* batch = nullptr;
    check(afdlink_receive(ffn, nullptr, nullptr, &batch));
    if (routed) check(afdlink_read(ffn, nullptr, batch, &place));
    check(routed ? afdlink_respond(ffn, nullptr, batch, &y) : afdlink_respond_dense(ffn, nullptr, batch, &dense, 1));
    afdlink_batch_free(batch);
    const afdlink_message* replies = nullptr;
    int32_t count = 0;
    check(routed ? afdlink_combine(attention, nullptr, 0, &out, AFDLINK_DEFAULT)
                 : afdlink_wait_borrowed(attention, nullptr, 0, &replies, &count, AFDLINK_DEFAULT));
  });
  afdlink_free(ffn);
  afdlink_free(attention);
}

// ---- The inline socket API: a dense exchange against a native rank, and a bare socket that moves the same bytes

class Stream {
 public:
  Stream(Fd socket, bool blocking) : socket_(std::move(socket)) {
    ::fcntl(socket_.get(), F_SETFL, blocking ? 0 : O_NONBLOCK);
  }

  void write(const void* data, uint64_t bytes) const {
    move(bytes,
         [&](uint64_t done) { return ::send(socket_.get(), static_cast<const char*>(data) + done, bytes - done, 0); });
  }
  void read(void* data, uint64_t bytes) const {
    move(bytes, [&](uint64_t done) { return ::recv(socket_.get(), static_cast<char*>(data) + done, bytes - done, 0); });
  }

  static std::string frame(const std::string& text, uint64_t payload = 0) {
    const std::array<uint32_t, 4> prefix{0x69646661, static_cast<uint32_t>(text.size()), static_cast<uint32_t>(payload),
                                         0};
    return std::string(reinterpret_cast<const char*>(prefix.data()), sizeof prefix) + text;
  }
  void write(const std::string& bytes) const { write(bytes.data(), bytes.size()); }
  void read_reply(void* payload = nullptr) const {
    std::array<uint32_t, 4> prefix{};
    std::array<char, 1024> text{};
    read(prefix.data(), sizeof prefix);
    read(text.data(), prefix[1]);
    if (std::string_view(text.data()).starts_with("{\"error")) throw Unavailable("{}", text.data());
    read(payload, prefix[2]);
  }

 private:
  static void move(uint64_t bytes, const auto& call) {
    for (uint64_t done = 0; done < bytes;) {
      const ssize_t count = call(done);
      if (count == 0 || (count < 0 && errno != EAGAIN)) throw Unavailable("the socket failed");
      done += std::max<ssize_t>(count, 0);
    }
  }

  Fd socket_;
};

// Each side runs `step(what it sends, what it gets)`.
void ping_pong(const Run& run, const auto& attention, const auto& ffn) {
  run_sides([&] { attention(buffer(run.request_bytes), buffer(run.reply_bytes)); },
            [&] { ffn(buffer(run.reply_bytes), buffer(run.request_bytes)); });
}

void bare_socket(const Run& run, bool blocking) {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "make a socket pair");
  const Stream near(Fd{ends[0]}, blocking), far(Fd{ends[1]}, blocking);
  const auto send = [](const Stream& end, const Mapping& data) {
    dirty(data.data(), data.size()), end.write(data.data(), data.size());
  };
  const auto take = [](const Stream& end, const Mapping& data) {
    end.read(data.data(), data.size()), touch(data.data(), data.size());
  };
  ping_pong(
      run, [&](const Mapping& out, const Mapping& in) { run.measure([&] { send(near, out), take(near, in); }); },
      [&](const Mapping& out, const Mapping& in) { run.repeat([&] { take(far, in), send(far, out); }); });
}

Stream attach_inline(const Run& run, const char* role) {
  Stream stream(dial_unix(run.arguments.at(3) + ".inline"), true);
  stream.write(Stream::frame(fmt::format(
      R"({{"op":"attach","version":1,"role":"{}","rank":0,"group":{{"name":"bench","attention_ranks":1,"ffn_ranks":1,"hidden":{},"max_tokens":{},"stages":1}}}})",
      role, run.hidden, run.tokens)));
  stream.read_reply();
  return stream;
}

void inline_attention(const Run& run) {
  const auto attention = [&](const Mapping& out, const Mapping& in) {
    const Stream stream = attach_inline(run, "attention");
    const std::string send = Stream::frame(
        fmt::format(R"({{"op":"send","tensors":[{{"dtype":"uint8","shape":[{}]}}]}})", out.size()), out.size());
    const std::string wait = Stream::frame(R"({"op":"wait"})");
    run.measure([&] {
      dirty(out.data(), out.size());
      stream.write(send), stream.write(out.data(), out.size()), stream.write(wait);
      stream.read_reply(), stream.read_reply(in.data());
      touch(in.data(), in.size());
    });
  };
  const auto ffn = [&](const Mapping& out, const Mapping& in) {
    Ffn rank({.name = "bench", .hidden = run.hidden, .max_tokens = run.tokens, .stages = 1}, 0,
             {{.socket = run.arguments.at(3)}});
    std::array<Tensor, 1> reply{{{nullptr, kUint8, {static_cast<int64_t>(out.size())}}}};
    run.repeat([&] {
      Batch batch = rank.receive();
      touch(batch.tensors()[0].tensors[0].data, in.size());
      const MutableTensor place = rank.reserve(batch, 0, reply)[0];
      dirty(place.data, out.size());
      reply[0] = place;
      rank.respond(batch, std::array{RankTensors{0, reply}});
    });
  };
  ping_pong(run, attention, ffn);
}

void inline_ffn(const Run& run) {
  const auto attention = [&](const Mapping& out, const Mapping& in) {
    Attention rank({.name = "bench", .hidden = run.hidden, .max_tokens = run.tokens, .stages = 1}, 0,
                   {.socket = run.arguments.at(3)});
    const MutableTensor place =
        rank.reserve(std::array{Tensor{nullptr, kUint8, {static_cast<int64_t>(out.size())}}})[0];
    run.measure([&] {
      dirty(place.data, out.size());
      touch(rank.wait(rank.send(std::array<Tensor, 1>{place}))[0].tensors[0].data, in.size());
    });
  };
  const auto ffn = [&](const Mapping& out, const Mapping& in) {
    const Stream stream = attach_inline(run, "ffn");
    const std::string receive = Stream::frame(R"({"op":"receive"})");
    int batch = 0;
    stream.write(receive);
    run.repeat([&] {
      stream.read_reply(in.data());
      touch(in.data(), in.size());
      dirty(out.data(), out.size());
      stream.write(Stream::frame(
          fmt::format(
              R"({{"op":"respond","batch":{},"messages":[{{"rank":0,"tensors":[{{"dtype":"uint8","shape":[{}]}}]}}]}})",
              ++batch, out.size()),
          out.size()));
      stream.write(out.data(), out.size()), stream.write(receive);
      stream.read_reply();
    });
  };
  ping_pong(run, attention, ffn);
}

// ---- A routed exchange on two cores. The arguments after the socket are the wire, the layout and the scales' order.

void arranged(const Run& run) {
  Group group = run.routed_group();
  group.moe.value().wire = parse_wire(run.arguments.at(4));
  const RoutedLayout layout = routed_layout(group);
  const ReceiveOptions options{.layout = parse_layout(run.arguments.at(5)),
                               .column_major_scales = run.arguments.at(6) == "column_major"};
  const auto attention = [&] {
    Attention rank(group, 0, {.socket = run.arguments.at(3)});
    const workload::Tokens tokens(group, run.tokens, 1);
    const Mapping x = buffer(run.reply_bytes), y = buffer(run.reply_bytes), scales = buffer(run.reply_bytes);
    std::ranges::copy(tokens.values, x.data());
    const MutableTensor out{y.data(), kBfloat16, {run.tokens, run.hidden}};
    RowTensors given = RowShapes(layout, 1, {}, run.tokens).tensors();
    const bool quantised_already = layout.quantised() && !layout.format().fused;
    const Tensor rows = quantised_already ? Tensor{x.data(), given.tokens->dtype, given.tokens->shape}
                                          : Tensor{x.data(), out.dtype, out.shape};
    DispatchOptions extra;
    if (quantised_already) extra.scales = {scales.data(), given.scales->dtype, given.scales->shape};
    rank.wait_ready();
    run.measure([&] {
      dirty(x.data(), byte_size(rows.dtype, rows.shape).value_or(0));
      rank.combine(rank.dispatch(rows, tokens.topk_ids(), tokens.topk_weights(), extra), out);
      touch(y.data(), y.size());
    });
  };
  const auto ffn = [&] {
    Ffn rank(group, 0, {{.socket = run.arguments.at(3)}});
    const Mapping outputs = Mapping::anonymous(layout.reply_bytes(capacity(group, 0, 1, options.layout)));
    bool filled = false;
    run.repeat([&] {
      Batch batch = rank.receive(options);
      // Only the rows in use, which are the same each time: a masked batch has gigabytes of others.
      for (size_t expert = 0; !filled && expert < batch.offsets().size(); ++expert) {
        const int64_t rows = options.layout == Layout::kTokens ? batch.rows() : batch.counts()[expert];
        std::memset(outputs.data() + layout.reply_bytes(batch.offsets()[expert]), 0x3f, layout.reply_bytes(rows));
      }
      filled = true;
      rank.respond(batch, {outputs.data(), kBfloat16, batch.shapes().outputs()});
    });
  };
  run_sides(attention, ffn);
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  namespace bench = afdlink::bench;
  const bench::Run run(argc, argv);
  if (run.name == "routed") {
    bench::arranged(run);
  } else if (run.name.starts_with("bare")) {
    bench::bare_socket(run, run.name == "bare-blocking");
  } else if (run.name.starts_with("inline")) {
    (run.name == "inline-ffn" ? bench::inline_ffn : bench::inline_attention)(run);
  } else {
    bench::move_to_side(0);
    (run.name.starts_with("cpp") ? bench::through_cpp : bench::through_c)(run, run.name.ends_with("routed"));
  }
}
