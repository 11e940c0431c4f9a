// Stands in for a frontend that sends its tensors inline: an ordinary rank, in a process of its own, whose calls come
// over the socket on its standard input. So it outlives its server, and a fault of its own ends nobody else.
#include <poll.h>

#include <map>
#include <numeric>
#include <thread>

#include "afdlink/base/cpu_claim.h"
#include "afdlink/client/afdlink.h"
#include "afdlink/daemon/cli/commands.h"
#include "afdlink/daemon/cli/inline_frames.h"
#include "afdlink/proto/network.h"

namespace afdlink::cli {
namespace {

using nlohmann::json;

constexpr size_t kMaxBatches = 64;  // Unanswered ones.

template <typename T>
T required(const std::optional<T>& value, const char* name) {
  if (!value) throw InvalidArgument("{} is missing", name);
  return *value;
}

TimeLimit timeout_of(const Fields& fields) { return TimeLimit(fields.number("timeout")); }

Group group_of(const json* object) {
  if (object == nullptr) throw InvalidArgument("group is missing");
  const Fields fields(*object, {"name", "attention_ranks", "ffn_ranks", "hidden", "max_tokens", "stages", "dtype",
                                "moe", "request_bytes", "reply_bytes"});
  const auto number = [&](const char* name) { return required(fields.integer(name), name); };
  Group group{required(fields.text("name"), "name"), number("attention_ranks"), number("ffn_ranks"), number("hidden"),
              number("max_tokens")};
  group.stages = fields.integer("stages").value_or(group.stages);
  if (const auto dtype = fields.text("dtype")) group.dtype = parse_float(*dtype);
  group.request_bytes = fields.wide("request_bytes");
  group.reply_bytes = fields.wide("reply_bytes");
  if (const json* given = fields.find("moe")) {
    const Fields spec(*given, {"experts", "topk", "wire", "placement", "activation", "reduce_groups"});
    Moe& moe =
        group.moe.emplace(Moe{required(spec.integer("experts"), "experts"), required(spec.integer("topk"), "topk")});
    if (const auto wire = spec.text("wire")) moe.wire = parse_wire(*wire);
    moe.activation = spec.text("activation").value_or(moe.activation);
    for (const json& ids : spec.list("placement")) moe.placement.push_back(integers_of(ids, "an entry of placement"));
    for (const json& ranks : spec.list("reduce_groups"))
      moe.reduce_groups.push_back(integers_of(ranks, "an entry of reduce_groups"));
  }
  return group;
}

class InlineRank {
 public:
  explicit InlineRank(const InlineRankFlags& flags) : flags_(flags) {}

  void serve() try {
    while (true) {
      try {
        handle(frames_.next_request());
      } catch (const Error& error) {
        frames_.refuse(error);
      }
    }
  } catch (const Disconnected& error) {
    if (*error.what() != 0) InlineFrames::refuse_connection(STDIN_FILENO, InvalidArgument("{}", error.what()));
  }

  std::atomic<bool> introduced = false;

 private:
  void handle(const json& request) {
    using Operation = void (InlineRank::*)(const json&);
    static const std::map<std::string, Operation, std::less<>> kOperations{
        {"attach", &InlineRank::attach},     {"wait_ready", &InlineRank::wait_ready},
        {"dispatch", &InlineRank::dispatch}, {"combine", &InlineRank::combine},
        {"send", &InlineRank::send},         {"wait", &InlineRank::wait},
        {"cancel", &InlineRank::cancel},     {"receive", &InlineRank::receive},
        {"respond", &InlineRank::respond},   {"fail", &InlineRank::fail},
        {"pending", &InlineRank::pending},   {"timings", &InlineRank::timings}};
    const auto name = request.find("op");
    const auto operation = name != request.end() && name->is_string()
                               ? kOperations.find(name->get_ref<const std::string&>())
                               : kOperations.end();
    if (operation == kOperations.end())
      throw InvalidArgument("a request must be an object whose op is one of those in docs/socket.md");
    (this->*operation->second)(request);
  }

  // For a request that brings no tensors.
  Fields bare(const json& request, std::initializer_list<std::string_view> known) const {
    frames_.expect_payload({});
    return {request, known};
  }

  void done() { frames_.reply(json::object()); }

  Attention& attention() {
    if (!attention_) throw InvalidArgument("this is for a connection that is attached as an attention rank");
    return *attention_;
  }

  Ffn& ffn() {
    if (!ffn_) throw InvalidArgument("this is for a connection that is attached as an FFN rank");
    return *ffn_;
  }

  // Private memory for these tensors, which may have `limit` bytes each.
  std::vector<MutableTensor> place(std::span<const Tensor> like, uint64_t limit) {
    std::vector<MutableTensor> tensors;
    for (const Tensor& tensor : like) {
      const uint64_t bytes = byte_size(tensor.dtype, tensor.shape).value_or(0);
      if (bytes > limit)
        throw InvalidArgument("a tensor of {} has {} bytes, and this group's have at most {}", to_string(tensor.shape),
                              bytes, limit);
      Mapping& memory = scratch_.at(tensors.size());
      if (memory.size() < bytes) memory = Mapping::anonymous(std::min(2 * bytes, limit));
      tensors.push_back({memory.data(), tensor.dtype, tensor.shape});
    }
    return tensors;
  }

  json add_messages(std::span<const RankTensors> messages) {
    json list = json::array();
    for (const auto& [rank, tensors] : messages) {
      json& message = list.emplace_back(json::object());
      message["rank"] = rank;
      json& own = message["tensors"] = json::array();
      for (const Tensor& tensor : tensors) own.push_back(frames_.add(tensor));
    }
    return list;
  }

  static json list_requests(std::span<const OpenRequest> requests) {
    json list = json::array();
    for (const auto& [sender, stage, layer] : requests) list.push_back(json::array_t{sender, stage, layer});
    return list;
  }

  // ---- Both roles

  void attach(const json& request) {
    const auto version = request.find("version");
    if (version == request.end() || *version != kInlineVersion)
      throw InvalidArgument("this server speaks version {} of the inline API", kInlineVersion);
    const Fields fields =
        bare(request, {"op", "version", "group", "role", "rank", "timeout", "max_batch_rows", "linger", "sum_wait"});
    if (introduced) throw InvalidArgument("this connection is attached already");
    const Group group = group_of(fields.find("group"));
    const std::string role = required(fields.text("role"), "role");
    if (role != "attention" && role != "ffn") throw InvalidArgument("role must be attention or ffn");
    const int rank = required(fields.integer("rank"), "rank");
    FfnOptions options{{.socket = flags_.socket, .timeout = timeout_of(fields), .for_user = flags_.user},
                       fields.wide("max_batch_rows")};
    options.linger = TimeLimit(fields.number("linger")).value_or(options.linger);
    options.sum_wait = TimeLimit(fields.number("sum_wait")).value_or(options.sum_wait);
    introduced = true;
    try {
      role == "ffn" ? void(ffn_.emplace(group, rank, options)) : void(attention_.emplace(group, rank, options));
    } catch (const Error&) {
      introduced = false;
      throw;
    }
    frames_.reply({{"version", kInlineVersion}});
  }

  void wait_ready(const json& request) {
    const TimeLimit timeout = timeout_of(bare(request, {"op", "timeout"}));
    ffn_ ? ffn_->wait_ready(timeout) : attention().wait_ready(timeout);
    done();
  }

  // ---- Attention

  void dispatch(const json& request) {
    const Fields fields(request, {"op", "stage", "layer", "tensors"});
    const Group& group = attention().group();
    const std::vector<Tensor> like = fields.tensors();
    check_range("the number of a dispatch's tensors", std::ssize(like), 3, 4);
    frames_.expect_payload(like);
    if (like[0].shape.size() != 0) check_range("the number of tokens", like[0].shape[0], 0, group.max_tokens);
    const std::vector<MutableTensor> tensors =
        place(like, uint64_t{8} * group.max_tokens * std::max(group.hidden, kMaxTopk));
    frames_.read_into(tensors);
    const Handle handle =
        attention_->dispatch(tensors[0], tensors[1], tensors[2],
                             {fields.integer("stage").value_or(0), fields.integer("layer").value_or(0),
                              tensors.size() == 4 ? std::optional<Tensor>(tensors[3]) : std::nullopt});
    handles_[handle.stage] = handle;
    done();
  }

  void combine(const json& request) {
    const Fields fields = bare(request, {"op", "stage", "timeout"});
    const Handle handle = attention().open_request(fields.integer("stage").value_or(0));
    const Group& group = attention_->group();
    const MutableTensor out =
        place(std::array{Tensor{nullptr, dtype_of(group.dtype), {handle.tokens, group.hidden}}}, kMaxOutboxBytes)[0];
    attention_->combine(handle, out, timeout_of(fields));
    frames_.reply({{"tensors", json::array_t{frames_.add(out)}}});
  }

  void send(const json& request) {
    const Fields fields(request, {"op", "stage", "layer", "to", "tensors"});
    const std::optional<std::vector<int>> to = fields.integers("to");
    const SendOptions options{fields.integer("stage").value_or(0), fields.integer("layer").value_or(0), to};
    for (const int rank : to.value_or(std::vector<int>()))
      check_range("a rank in `to`", rank, 0, attention().group().ffn_ranks - 1);
    std::vector<Tensor> tensors = fields.tensors();
    frames_.expect_payload(tensors);
    const std::span<const MutableTensor> places = attention().reserve(tensors, options.stage);
    frames_.read_into(places);
    std::ranges::copy(places, tensors.begin());
    handles_[options.stage] = attention_->send(tensors, options);
    done();
  }

  void wait(const json& request) {
    const Fields fields = bare(request, {"op", "stage", "timeout"});
    // The reply's end is held back until the rank knows that it has not been replaced while it read.
    const auto begin = [&](Attention::Replies replies) {
      json reply = json::object();
      reply["messages"] = add_messages(replies);
      frames_.begin_reply(reply);
    };
    attention().wait(attention().open_request(fields.integer("stage").value_or(0)), begin, timeout_of(fields));
    frames_.finish_reply();
  }

  void timings(const json& request) {
    const int stage = bare(request, {"op", "stage"}).integer("stage").value_or(0);
    check_range("stage", stage, 0, attention().group().stages - 1);
    if (handles_[stage].sequence == 0) throw InvalidArgument("stage {} has had no request", stage);
    const auto [pack, pairs, combine, total] = attention_->timings(handles_[stage]);
    json ffn = json::array();
    for (const auto& [rank, wire, queue, compute] : pairs) {
      ffn.push_back({{"rank", rank}, {"wire", wire.count()}, {"queue", queue.count()}, {"compute", compute.count()}});
    }
    frames_.reply({{"pack", pack.count()}, {"ffn", ffn}, {"combine", combine.count()}, {"total", total.count()}});
  }

  void cancel(const json& request) {
    const int stage = bare(request, {"op", "stage"}).integer("stage").value_or(0);
    attention().cancel(attention().open_request(stage));
    done();
  }

  // ---- FFN

  void receive(const json& request) {
    const Fields fields = bare(request, {"op", "stage", "senders", "layout", "align", "scales", "timeout"});
    if (batches_.size() == kMaxBatches)
      throw InvalidArgument("{} batches are unanswered, which is the limit", kMaxBatches);
    const std::optional<std::vector<int>> senders = fields.integers("senders");
    const std::string order = fields.text("scales").value_or("row_major");
    if (order != "row_major" && order != "column_major")
      throw InvalidArgument("scales must be row_major or column_major");
    Batch taken = ffn().receive({.stage = fields.integer("stage"),
                                 .senders = senders,
                                 .layout = parse_layout(fields.text("layout").value_or("contiguous")),
                                 .align = fields.integer("align").value_or(1),
                                 .column_major_scales = order == "column_major",
                                 .timeout = timeout_of(fields)});
    const Batch& batch = batches_.emplace(++last_batch_, std::move(taken)).first->second;
    json reply = json::object();
    reply["batch"] = last_batch_;
    reply["kind"] = batch.routed() ? "routed" : "dense";
    reply["layer"] = batch.layer();
    reply["requests"] = list_requests(batch.requests());
    if (!batch.routed()) {
      reply["messages"] = add_messages(batch.tensors());
      return frames_.reply(reply);
    }
    const auto add = [&](const char* name, const Tensor& tensor) {
      reply["tensors"].emplace_back(frames_.add(tensor))["name"] = name;
    };
    const Shape per_expert{std::ssize(batch.experts())};
    add("experts", {batch.experts().data(), kInt32, per_expert});
    add("offsets", {batch.offsets().data(), kInt64, per_expert});
    add("counts", {batch.counts().data(), kInt64, per_expert});
    for (const auto& [name, member] : RowTensors::kFields) {
      if (const auto& tensor = batch.gathered().*member) add(name, *tensor);
    }
    frames_.reply(reply);
  }

  auto find_batch(const Fields& fields) {
    ffn();
    const auto batch = batches_.find(required(fields.wide("batch"), "batch"));
    if (batch == batches_.end()) throw InvalidArgument("there is no such batch, or it has been answered already");
    return batch;
  }

  void respond(const json& request) {
    const Fields fields(request, {"op", "batch", "tensors", "messages"});
    const auto found = find_batch(fields);
    Batch& batch = found->second;
    if (fields.find(batch.routed() ? "messages" : "tensors") != nullptr) {
      throw InvalidArgument("a routed batch is answered with tensors, and a dense one with messages");
    }
    batch.routed() ? respond_routed(batch, fields) : respond_dense(batch, fields);
    batches_.erase(found);
    done();
  }

  void respond_routed(Batch& batch, const Fields& fields) {
    const std::vector<Tensor> like = fields.tensors();
    check_range("the number of a routed answer's tensors", std::ssize(like), 1, 1);
    frames_.expect_payload(like);
    const std::vector<MutableTensor> y = place(like, kMaxOutboxBytes);
    expect_tensor("y", y[0], dtype_of(ffn_->group().dtype), batch.shapes().outputs());  // Before it takes up memory.
    frames_.read_into(y);
    ffn_->respond(batch, y[0]);
  }

  void respond_dense(Batch& batch, const Fields& fields) {
    std::vector<std::pair<int, std::vector<Tensor>>> messages;
    std::vector<Tensor> all;
    for (const json& entry : fields.list("messages")) {
      const Fields message(entry, {"rank", "tensors"});
      std::ranges::copy(messages.emplace_back(required(message.integer("rank"), "rank"), message.tensors()).second,
                        std::back_inserter(all));
    }
    frames_.expect_payload(all);
    std::vector<RankTensors> replies;
    for (auto& [rank, tensors] : messages) {
      const std::span<const MutableTensor> places = ffn_->reserve(batch, rank, tensors);
      frames_.read_into(places);
      std::ranges::copy(places, tensors.begin());
      replies.push_back({rank, tensors});
    }
    ffn_->respond(batch, replies);
  }

  void fail(const json& request) {
    const Fields fields = bare(request, {"op", "batch", "reason"});
    const auto batch = find_batch(fields);
    ffn_->fail(batch->second, fields.text("reason").value_or(""));
    batches_.erase(batch);
    done();
  }

  void pending(const json& request) {
    bare(request, {"op"});
    frames_.reply({{"requests", list_requests(ffn().pending())}});
  }

  const InlineRankFlags& flags_;
  InlineFrames frames_{STDIN_FILENO};
  std::optional<Attention> attention_;
  std::array<Handle, kMaxStages> handles_;  // Each stage's last.
  std::optional<Ffn> ffn_;
  std::map<int64_t, Batch> batches_;
  int64_t last_batch_ = 0;
  std::array<Mapping, 4> scratch_;
};

// The rank is lost as soon as its frontend is, even in the middle of a wait.
[[noreturn]] void exit_with_frontend(const Fd& socket, const std::atomic<bool>& introduced) {
  const Fd process = open_peer_process(socket);
  std::array watched{pollfd{.fd = socket.get()}, pollfd{.fd = process.get(), .events = POLLIN}};
  while (::poll(watched.data(), watched.size(), kHelloTimeout / 1ms) <= 0 && introduced) {
  }
  ::_exit(0);
}

}  // namespace

void run_inline_rank(const InlineRankFlags& flags) {
  static const Fd socket = Fd::duplicate(STDIN_FILENO);
  checked(::fcntl(socket.get(), F_SETFL, 0), "make the frontend's socket block");
  // It has inherited the core of the server's control thread. It does the frontend's work, and so goes where that may.
  std::vector<int> cpus = peer_cpus(socket);
  if (cpus.empty()) {
    cpus.resize(CPU_SETSIZE);
    std::iota(cpus.begin(), cpus.end(), 0);
  }
  pin_this_thread(cpus);

  static InlineRank rank(flags);
  std::thread([] { exit_with_frontend(socket, rank.introduced); }).detach();
  rank.serve();
  ::_exit(0);
}

}  // namespace afdlink::cli
