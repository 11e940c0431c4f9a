// The GPU kernels against the CPU's, bit for bit.
#include <numeric>

#include "gpu/fixture.h"
#include "support/random_groups.h"
#include "support/random_rows.h"

namespace afdlink::test {
namespace {

using Bytes = std::vector<std::byte>;
using workload::first_rows;
using workload::Tokens;

Bytes bytes_in(const Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.data);
  return {data, data + byte_size(tensor.dtype, tensor.shape).value_or(0)};
}

class Bits : public GpuTest, protected RandomGroups {
 protected:
  Bytes random_rows(const Group& group, int64_t rows) {
    Bytes all;
    while (rows-- > 0) std::ranges::copy(random_row(random_, group.dtype, group.hidden), std::back_inserter(all));
    return all;
  }

  Tokens wild_tokens(const Group& group, int64_t count) {
    Tokens tokens(group, count, random_());
    tokens.values = random_rows(group, count);
    return tokens;
  }

  // Runs one exchange in a group of CPU ranks and in one of GPU ranks, with the same arbitrary expert outputs, and
  // compares each batch and each result.
  void compare(Group group, std::vector<Tokens> inputs, int align = 1) {
    group = resolved(group);
    Group twin = group;
    twin.name += " on the CPU";
    std::deque<Attention> cpu_senders;
    std::deque<Ffn> cpu_servers;
    std::deque<GpuAttention> senders;
    std::deque<GpuFfn> servers;
    for (int rank = 0; rank < group.attention_ranks; ++rank) {
      cpu_senders.emplace_back(twin, rank, options(Role::kAttention));
      senders.emplace_back(group, rank, device(), options(Role::kAttention));
    }
    for (int rank = 0; rank < group.ffn_ranks; ++rank) {
      cpu_servers.emplace_back(twin, rank, FfnOptions{options(Role::kAttention)});
      servers.emplace_back(group, rank, device(), FfnOptions{options(Role::kFfn)});
    }
    const auto all_ready = [](auto&... roles) {
      (std::ranges::for_each(roles, [](auto& rank) { rank.wait_ready(); }), ...);
    };
    all_ready(cpu_senders, cpu_servers, senders, servers);

    for (int rank = 0; rank < group.attention_ranks; ++rank) {
      dispatch(cpu_senders[rank], inputs[rank]);
      senders[rank].dispatch(inputs[rank]);
    }
    for (int rank = 0; rank < group.ffn_ranks; ++rank) compare_batch(cpu_servers[rank], servers[rank], align);
    for (int rank = 0; rank < group.attention_ranks; ++rank) {
      ASSERT_EQ(senders[rank].combine(senders[rank]->last_request(0)),
                combine(cpu_senders[rank], cpu_senders[rank].open_request(0)));
    }
  }

  void compare_batch(Ffn& cpu, GpuFfn& server, int align) {
    const Group& group = cpu.group();
    Batch expected = cpu.receive({.stage = 0, .align = align});
    const auto receive = [&] {
      return pick(0, 1) == 0 ? server.receive({.layer = 0, .align = align})
                             : server.accept({.stage = 0, .align = align});
    };
    GpuFfn::Received received = receive();
    while (server.senders(received).empty()) received = receive();  // It made way for a mirror that has moved.
    auto& [batch, place] = received;
    std::vector<int64_t> index(expected.offsets().begin(), expected.offsets().end());
    index.insert(index.end(), expected.counts().begin(), expected.counts().end());
    index.insert(index.end(), group.attention_ranks, 1);
    index.push_back(0);
    ASSERT_EQ(server.download<int64_t>(place.index), index);
    ASSERT_EQ(server.download(first_rows(*place.rows->tokens, expected.rows())), bytes_in(expected.tokens()));
    if (place.rows->scales) {
      ASSERT_EQ(server.download(first_rows(*place.rows->scales, expected.rows())), bytes_in(*expected.scales()));
    }

    const Bytes outputs = random_rows(group, expected.rows());
    const Tensor y{outputs.data(), dtype_of(group.dtype), {expected.rows(), group.hidden}};
    cpu.respond(expected, y);
    const MutableTensor on_device = server.zeros(y.dtype, {batch.rows(), group.hidden});
    server.overwrite(on_device, y);
    server->respond(server.stream(), batch, on_device);
  }
};
class MixedBits : public Bits {};
FOR_EACH_SETTING(Bits, settings());
FOR_EACH_SETTING(MixedBits, settings_beside_cpu_ranks());

TEST_P(Bits, OfRandomGroupsWithAnyValues) {
  for (int seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random_.seed(seed + std::hash<std::string>()(GetParam().name()));
    const Group group = random_group(small_group());
    std::vector<Tokens> inputs;
    for (int rank = 0; rank < group.attention_ranks; ++rank) {
      inputs.push_back(random_tokens(group));
      inputs.back().values = random_rows(group, inputs.back().count);
    }
    compare(group, inputs, std::array{1, 3, 16}[pick(0, 2)]);
  }
}

TEST_P(Bits, OfEverySixteenBitValue) {
  for (const Float type : {Float::kBfloat16, Float::kFloat16}) {
    for (const float largest : {448.0F, 1.0F, 300.0F}) {
      Group group = small_group();
      const Bytes row = every_value_up_to(type, largest);
      group.hidden = static_cast<int>(row.size() / 2);
      group.dtype = type;
      group.moe->wire = Wire::kFp8E4m3;
      Tokens tokens(group, 1, 0);
      tokens.values = row;
      compare(group, {tokens});
    }
  }
}

TEST_P(Bits, OfDeepSeeksShape) {
  Group group = small_group(1, 2);
  group.hidden = 7168;
  group.max_tokens = 33;
  group.dtype = Float::kBfloat16;
  group.moe = Moe{.experts = 256, .topk = 8, .wire = Wire::kFp8E4m3};
  compare(group, {wild_tokens(group, 33)});
}

// More of each than a warp has lanes or a block has threads, and more rows than are shared between warps.
TEST_P(Bits, OfManyTokensExpertsAndChoices) {
  Group group = small_group(2, 1);
  group.max_tokens = 300;
  group.moe = Moe{.experts = 600, .topk = 64};
  compare(group, {wild_tokens(group, 300), wild_tokens(group, 65)}, 2);

  group = small_group();
  group.max_tokens = 5500;
  group.hidden = 1028;
  group.moe = Moe{.experts = 3, .topk = 1, .wire = Wire::kFp8E4m3};
  if (GetParam().memory == "device") compare(group, {Tokens(group, 5500, 1)});
}

TEST_P(Bits, OfTheRowsThatBrokeOtherTransports) {
  const Group group = small_group(2, 2);
  Tokens odd(group, 4, 1);
  odd.ids = {3, -1, -1, -1, 5, 5, 0, 1};
  odd.weights = {0.5F, NAN, NAN, NAN, 0.25F, 0.5F, 1, 1};
  compare(group, {odd, Tokens(group, 0, 2)});

  // Every sender full, and every id on rank 0: it is exactly at capacity, and rank 1's batch is empty.
  for (const int topk : {2, 6}) {
    Group full = small_group(2, 2);
    full.moe->topk = topk;
    Tokens tokens(full, full.max_tokens, 3);
    for (size_t i = 0; i < tokens.ids.size(); ++i) tokens.ids[i] = static_cast<int32_t>(i % topk % 4);
    compare(full, {tokens, tokens});
  }

  Group zeros = small_group();
  zeros.hidden = 128;
  zeros.moe->wire = Wire::kFp8E4m3;
  Tokens nothing(zeros, 1, 4);
  std::ranges::fill(nothing.values, std::byte{0});
  compare(zeros, {nothing}, 128);
}

TEST_P(MixedBits, OfWideIdsNarrowWeightsAndRowsThatAreQuantisedAlready) {
  Group group = small_group();
  group.hidden = 200;
  group.dtype = Float::kBfloat16;
  group.moe->wire = Wire::kFp8E4m3;
  GpuAttention a = attention(group);
  Ffn f(group, 0, {options(Role::kFfn)});
  a.wait_ready();
  std::vector<uint8_t> x(401);
  std::iota(x.begin(), x.end(), 0);
  const std::array scales{1.0F, 2.0F, 3.0F, 4.0F};
  const std::array<int64_t, 4> ids{7, -1, 2, 2};
  const std::array<uint16_t, 4> weights{0x3f00, 0, 0x3f80, 0x4000};  // 0.5, 0, 1, 2
  const auto* unaligned = static_cast<std::byte*>(a.upload({x.data(), kUint8, {401}}).data) + 1;
  const Handle handle = a->dispatch(a.stream(), {unaligned, kFp8E4m3, {2, 200}}, a.upload({ids.data(), kInt64, {2, 2}}),
                                    a.upload({weights.data(), kBfloat16, {2, 2}}),
                                    {.scales = a.upload({scales.data(), kFloat32, {2, 2}})});
  Batch batch = f.receive();
  std::rotate(x.begin() + 1, x.begin() + 201, x.end());
  EXPECT_EQ(bytes_in(batch.tokens()), bytes_in({&x[1], kUint8, {400}}));
  EXPECT_EQ(bytes_in(*batch.scales()), bytes_in({std::array{3.0F, 4.0F, 1.0F, 2.0F}.data(), kFloat32, {4}}));

  const std::vector<uint16_t> ones(400, 0x3f80);
  f.respond(batch, {ones.data(), kBfloat16, {2, 200}});
  std::vector<uint16_t> expected(200, 0x3f00);
  expected.resize(400, 0x4040);
  EXPECT_EQ(a.combine(handle), bytes_in({expected.data(), kBfloat16, {400}}));
}

// More FFN ranks and more senders than a warp has lanes. The crowd is on the CPU.
TEST_P(MixedBits, OfManyPeers) {
  const int crowd = 34;
  Group group = small_group(1, crowd);
  group.moe = Moe{.experts = crowd, .topk = 20};
  group = resolved(group);
  GpuAttention a = attention(group);
  std::deque<Ffn> servers;
  for (int rank = 0; rank < crowd; ++rank) servers.emplace_back(group, rank, FfnOptions{options(Role::kFfn)});
  a.wait_ready();
  Tokens tokens(group, 8, 1);
  const Handle handle = a.dispatch(tokens);
  for (Ffn& server : servers) serve_one(server);
  EXPECT_EQ(a.combine(handle), expected_result(group, 0, 0, tokens));

  group = resolved(small_group(crowd, 1));
  GpuFfn f = ffn(group);
  std::deque<Attention> senders;
  for (int rank = 0; rank < crowd; ++rank) senders.emplace_back(group, rank, options(Role::kAttention));
  f.wait_ready();
  for (int rank = 0; rank < crowd; ++rank) {
    Tokens own(group, rank % 9, rank);
    dispatch(senders[rank], own);
  }
  EXPECT_EQ(f.serve_one().size(), crowd);
  for (int rank = 0; rank < crowd; ++rank) {
    EXPECT_EQ(combine(senders[rank], senders[rank].open_request(0)),
              expected_result(group, rank, 0, Tokens(group, rank % 9, rank)));
  }
}

}  // namespace
}  // namespace afdlink::test
