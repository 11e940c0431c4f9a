// One cell of the matrix through the C++, C or socket interface, or its floor; see matrix.py. The case `routing` writes
// the senders' expert ids for the Python contestant.
#include <afdlink/afdlink.h>
#include <fmt/ranges.h>

#include "cell_floor.h"

namespace afdlink::bench {
namespace {

// ---- C++

void through_cpp(const Cell& cell) {
  const auto attention = [&](const std::vector<Sender>& senders, const auto& repeat) {
    std::vector<Attention> ranks;
    ranks.reserve(senders.size());
    for (int rank = 0; rank < std::ssize(senders); ++rank)
      ranks.emplace_back(cell.group, rank, RankOptions{cell.socket(Role::kAttention)});
    for (Attention& rank : ranks) rank.wait_ready();
    std::vector<Handle> handles(ranks.size());
    repeat([&] {
      for (size_t i = 0; i < ranks.size(); ++i) {
        const Sender& own = senders[i];
        own.write();
        handles[i] = cell.routed ? ranks[i].dispatch(own.input.x, own.routing.topk_ids(), own.routing.topk_weights(),
                                                     {.scales = own.input.scales})
                                 : ranks[i].send(std::array{tensor_of(own.given)});
      }
      for (size_t i = 0; i < ranks.size(); ++i) {
        if (cell.routed) {
          ranks[i].combine(handles[i], senders[i].out);
          senders[i].read();
          continue;
        }
        for (const RankTensors& reply : ranks[i].wait(handles[i])) touch(reply.tensors[0].data, cell.reply_bytes);
      }
    });
  };
  const auto ffn = [&](const std::vector<Server>& servers, const auto& repeat) {
    std::vector<Ffn> ranks;
    ranks.reserve(servers.size());
    for (int rank = 0; rank < std::ssize(servers); ++rank)
      ranks.emplace_back(cell.group, rank, FfnOptions{{cell.socket(Role::kFfn)}});
    for (Ffn& rank : ranks) rank.wait_ready();
    std::array<Tensor, 1> reply;
    std::vector<RankTensors> replies;
    replies.reserve(cell.group.attention_ranks);
    for (int sender = 0; sender < cell.group.attention_ranks; ++sender) replies.push_back({sender, reply});
    repeat([&] {
      for (size_t i = 0; i < ranks.size(); ++i) {
        Batch batch = ranks[i].receive(cell.options);
        if (cell.routed) {
          ranks[i].respond(batch, servers[i].y);
          continue;
        }
        for (const RankTensors& request : batch.tensors()) touch(request.tensors[0].data, cell.request_bytes);
        reply[0] = servers[i].write();
        ranks[i].respond(batch, replies);
      }
    });
  };
  time_sides(cell, attention, ffn);
}

// ---- C

void check(afdlink_status status) {
  if (status != AFDLINK_OK) throw Unavailable("{}", afdlink_error());
}

afdlink_tensor to_c(const Tensor& tensor) {
  afdlink_tensor theirs{const_cast<void*>(tensor.data), std::bit_cast<afdlink_dtype>(tensor.dtype),
                        static_cast<int32_t>(tensor.shape.size())};
  std::ranges::copy(tensor.shape.dims(), theirs.shape);
  return theirs;
}

// They last until the process ends.
std::vector<afdlink_rank*> open_c(const Cell& cell, Role role) {
  afdlink_group group = AFDLINK_GROUP_INIT;
  group.name = cell.group.name.c_str(), group.hidden = cell.hidden, group.max_tokens = cell.tokens, group.stages = 1;
  group.attention_ranks = cell.group.attention_ranks, group.ffn_ranks = cell.group.ffn_ranks;
  group.experts = cell.group.moe->experts, group.topk = cell.group.moe->topk, group.wire = cell.field("wire").c_str();
  afdlink_options options = AFDLINK_OPTIONS_INIT;
  options.socket = cell.socket(role).c_str();
  std::vector<afdlink_rank*> ranks(cell.group.ranks(role));
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    check((role == Role::kFfn ? afdlink_ffn_open : afdlink_attention_open)(&group, rank, &options, &ranks[rank]));
  for (afdlink_rank* rank : ranks) check(afdlink_wait_ready(rank, AFDLINK_DEFAULT));
  return ranks;
}

void through_c(const Cell& cell) {
  const auto attention = [&](const std::vector<Sender>& senders, const auto& repeat) {
    const std::vector<afdlink_rank*> ranks = open_c(cell, Role::kAttention);
    std::vector<std::array<afdlink_tensor, 5>> tensors;
    tensors.reserve(senders.size());
    for (const Sender& own : senders) {
      tensors.push_back({to_c(cell.routed ? own.input.x : tensor_of(own.given)), to_c(own.routing.topk_ids()),
                         to_c(own.routing.topk_weights()), to_c(own.input.scales.value_or(Tensor{})), to_c(own.out)});
    }
    repeat([&] {
      for (size_t i = 0; i < ranks.size(); ++i) {
        const auto& [x, ids, weights, scales, out] = tensors[i];
        senders[i].write();
        check(cell.routed ? afdlink_dispatch(ranks[i], nullptr, 0, 0, &x, &ids, &weights,
                                             scales.data != nullptr ? &scales : nullptr)
                          : afdlink_send(ranks[i], nullptr, 0, 0, &x, 1, nullptr, AFDLINK_DEFAULT));
      }
      for (size_t i = 0; i < ranks.size(); ++i) {
        const afdlink_message* replies = nullptr;
        int32_t count = 0;
        check(cell.routed ? afdlink_combine(ranks[i], nullptr, 0, &tensors[i].back(), AFDLINK_DEFAULT)
                          : afdlink_wait_borrowed(ranks[i], nullptr, 0, &replies, &count, AFDLINK_DEFAULT));
        if (cell.routed) senders[i].read();
        for (int32_t ffn = 0; ffn < count; ++ffn) touch(replies[ffn].tensors[0].data, cell.reply_bytes);
      }
    });
  };
  const auto ffn = [&](const std::vector<Server>& servers, const auto& repeat) {
    const std::vector<afdlink_rank*> ranks = open_c(cell, Role::kFfn);
    afdlink_receive_options options = AFDLINK_RECEIVE_OPTIONS_INIT;
    options.stage = 0, options.layout = static_cast<int32_t>(cell.options.layout);
    options.column_major_scales = cell.options.column_major_scales;
    std::vector<Mapping> memory;
    const auto place = [&](const std::optional<MutableTensor>& like) {
      return like ? to_c({memory.emplace_back(Mapping::anonymous(size_of(*like))).data(), like->dtype, like->shape})
                  : afdlink_tensor{};
    };
    std::vector<afdlink_destination> places;
    places.reserve(servers.size());
    for (const Server& own : servers) {
      places.push_back({sizeof(afdlink_destination), place(own.like.tokens), place(own.like.scales),
                        place(own.like.m_indices), place(own.like.topk_ids), place(own.like.topk_weights)});
    }
    std::vector<afdlink_message> replies;
    replies.reserve(cell.group.attention_ranks);
    for (int sender = 0; sender < cell.group.attention_ranks; ++sender) replies.push_back({sender, 1});
    repeat([&] {
      for (size_t i = 0; i < ranks.size(); ++i) {
        afdlink_batch* batch = nullptr;
        check(afdlink_receive(ranks[i], nullptr, &options, &batch));
        if (cell.routed) {
          const afdlink_tensor y = to_c(servers[i].y);
          check(afdlink_read(ranks[i], nullptr, batch, &places[i]));
          check(afdlink_respond(ranks[i], nullptr, batch, &y));
        } else {
          for (int32_t one = 0; one < batch->request_count; ++one)
            touch(batch->messages[one].tensors[0].data, cell.request_bytes);
          const afdlink_tensor own = to_c(servers[i].write());
          for (afdlink_message& reply : replies) reply.tensors[0] = own;
          check(afdlink_respond_dense(ranks[i], nullptr, batch, replies.data(), static_cast<int32_t>(replies.size())));
        }
        afdlink_batch_free(batch);
      }
    });
  };
  time_sides(cell, attention, ffn);
}

// ---- The inline socket API, for both roles. Each stand-in process shares its frontend's core.

class Frontend {
 public:
  static std::vector<Frontend> attach(const Cell& cell, Role role) {
    std::vector<Frontend> ranks;
    for (int rank = 0; rank < cell.group.ranks(role); ++rank) {
      Fd socket = dial_unix(cell.socket(role) + ".inline");
      checked(::fcntl(socket.get(), F_SETFL, 0), "make a socket block");
      ranks.emplace_back(std::move(socket))
          .request(fmt::format(
              R"({{"op":"attach","version":1,"role":"{}","rank":{},"group":{{"name":"{}","attention_ranks":{},"ffn_ranks":{},)"
              R"("hidden":{},"max_tokens":{},"stages":1,"moe":{{"experts":{},"topk":{},"wire":"{}"}}}}}})",
              to_string(role), rank, cell.group.name, cell.group.attention_ranks, cell.group.ffn_ranks, cell.hidden,
              cell.tokens, cell.group.moe->experts, cell.group.moe->topk, cell.field("wire")));
      ranks.back().request(R"({"op":"wait_ready"})");
    }
    for (const Frontend& rank : ranks) rank.reply(), rank.reply();
    return ranks;
  }

  explicit Frontend(Fd socket) : stream_(std::move(socket)) {}

  void request(std::string_view text, std::span<const Tensor> tensors = {}) const {
    Prefix prefix{.text_bytes = static_cast<uint32_t>(text.size())};
    for (const Tensor& tensor : tensors) prefix.payload_bytes += size_of(tensor);
    const std::string frame = std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix).append(text);
    stream_.write(frame.data(), frame.size());
    for (const Tensor& tensor : tensors) stream_.write(tensor.data, size_of(tensor));
  }

  // Returns the size of its payload.
  uint64_t reply(const Mapping& payload = {}) const {
    Prefix prefix;
    stream_.read(&prefix, sizeof prefix);
    std::string text(prefix.text_bytes, 0);
    stream_.read(text.data(), text.size());
    if (text.starts_with("{\"error") || prefix.payload_bytes > payload.size())
      throw Unavailable("unexpected reply: {}", text);
    stream_.read(payload.data(), prefix.payload_bytes);
    return prefix.payload_bytes;
  }

 private:
  struct Prefix {
    uint32_t magic = 0x69646661;
    uint32_t text_bytes = 0;
    uint64_t payload_bytes = 0;
  };

  Stream stream_;
};

std::string list_of(std::span<const Tensor> tensors) {
  std::vector<std::string> texts;
  for (const Tensor& tensor : tensors)
    texts.push_back(
        fmt::format(R"({{"dtype":"{}","shape":[{}]}})", to_string(tensor.dtype), fmt::join(tensor.shape.dims(), ",")));
  return fmt::format(R"("tensors":[{}])", fmt::join(texts, ","));
}

void through_socket(const Cell& cell) {
  const auto attention = [&](const std::vector<Sender>& senders, const auto& repeat) {
    const std::vector<Frontend> ranks = Frontend::attach(cell, Role::kAttention);
    std::vector<std::vector<Tensor>> tensors;
    for (const Sender& own : senders) {
      tensors.push_back({tensor_of(own.given)});
      if (cell.routed) tensors.back() = {own.input.x, own.routing.topk_ids(), own.routing.topk_weights()};
      if (cell.routed && own.input.scales) tensors.back().push_back(*own.input.scales);
    }
    const std::string start =
        fmt::format(R"({{"op":"{}",{}}})", cell.routed ? "dispatch" : "send", list_of(tensors[0]));
    repeat([&] {
      for (size_t i = 0; i < ranks.size(); ++i) senders[i].write(), ranks[i].request(start, tensors[i]);
      for (size_t i = 0; i < ranks.size(); ++i) {
        ranks[i].request(cell.routed ? R"({"op":"combine"})" : R"({"op":"wait"})");
        ranks[i].reply(), ranks[i].reply(senders[i].result);
        senders[i].read();
      }
    });
  };
  const auto ffn = [&](const std::vector<Server>& servers, const auto& repeat) {
    const std::vector<Frontend> ranks = Frontend::attach(cell, Role::kFfn);
    const std::string receive = fmt::format(R"({{"op":"receive","stage":0,"layout":"{}","scales":"{}"}})",
                                            cell.field("layout"), cell.field("scales"));
    std::vector<Mapping> batches;
    std::vector<std::vector<Tensor>> tensors;
    std::vector<std::string> answers;
    for (const Server& own : servers) {
      batches.push_back(Mapping::anonymous(2 * own.outputs.size() * cell.group.attention_ranks + kMapAlignment));
      tensors.emplace_back(cell.routed ? 1 : cell.group.attention_ranks, cell.routed ? own.y : tensor_of(own.slabs[0]));
      const std::string one = list_of(std::span(tensors.back()).first(1));
      std::vector<std::string> messages;
      for (size_t sender = 0; sender < tensors.back().size(); ++sender)
        messages.push_back(fmt::format(R"({{"rank":{},{}}})", sender, one));
      answers.push_back(cell.routed ? one : fmt::format(R"("messages":[{}])", fmt::join(messages, ",")));
    }
    int64_t batch = 0;
    ranks[0].request(receive);
    repeat([&] {
      ++batch;
      for (size_t i = 0; i < ranks.size(); ++i) {
        const uint64_t bytes = ranks[i].reply(batches[i]);
        if (!cell.routed) touch(batches[i].data(), bytes), servers[i].write();
        ranks[i].request(fmt::format(R"({{"op":"respond","batch":{},{}}})", batch, answers[i]), tensors[i]);
        ranks[(i + 1) % ranks.size()].request(receive);
        ranks[i].reply();
      }
    });
  };
  time_sides(cell, attention, ffn);
}

void write_routing(const Cell& cell) {
  for (int sender = 0; sender < cell.group.attention_ranks; ++sender)
    fmt::print("{}\n", fmt::join(cell.routing(sender).ids, " "));
}

}  // namespace
}  // namespace afdlink::bench

int main(int argc, char** argv) {
  namespace bench = afdlink::bench;
  const bench::Cell cell(argc, argv);
  if (cell.name == "floor") {
    bench::Floor(cell).run();
  } else if (cell.name == "routing") {
    bench::write_routing(cell);
  } else {
    (cell.over_socket                 ? bench::through_socket
     : cell.field("interface") == "c" ? bench::through_c
                                      : bench::through_cpp)(cell);
  }
}
