/* Both roles in one process: a dense exchange, and a routed one that is served in the ordinary way and then by a fused
 * kernel. Start `afdlink up` first.
 *
 *   cc exchange.c -ffp-contract=off $(pkg-config --cflags --libs afdlink) && ./a.out [SOCKET [GROUP]] */
#include <afdlink/afdlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fused_expert.h"

enum { TOKENS = 5, HIDDEN = 40, TOPK = 3, EXPERTS = 4 };

static void check(afdlink_status status) {
  if (status == AFDLINK_OK) return;
  (void)fprintf(stderr, "%s\n", afdlink_error());
  _Exit(1);
}

static void serve_gathered(afdlink_rank* ffn, afdlink_batch* batch) {
  static float rows[TOKENS * TOPK][HIDDEN];
  static int32_t m_indices[TOKENS * TOPK];
  afdlink_destination place = AFDLINK_DESTINATION_INIT;
  check(afdlink_get_shapes(ffn, NULL, batch, &place));
  place.tokens.data = rows;
  place.m_indices.data = m_indices;
  check(afdlink_read(ffn, NULL, batch, &place));
  for (int64_t row = 0; row < batch->rows; ++row) {
    for (int i = 0; i < HIDDEN; ++i) rows[row][i] *= (float)(batch->experts[m_indices[row]] + 1);
  }
  check(afdlink_respond(ffn, NULL, batch, &place.tokens));
}

static void serve_fused(afdlink_rank* ffn, afdlink_batch* batch) {
  const afdlink_plan* plan = NULL;
  check(afdlink_get_plan(ffn, batch, &plan));
  for (int32_t sender = 0; sender < plan->senders; ++sender) {
    for (int32_t token = 0; token < plan->blocks[sender].tokens; ++token)
      fused_expert(plan, batch->experts, sender, token, 0, 1);
  }
  check(afdlink_commit(ffn, NULL, batch));
}

static void route(afdlink_rank* attention, afdlink_rank* ffn, void (*serve)(afdlink_rank*, afdlink_batch*),
                  void* result) {
  float values[TOKENS * HIDDEN];
  for (int i = 0; i < TOKENS * HIDDEN; ++i) values[i] = (float)(i - 70) / 7;
  int32_t chosen[TOKENS][TOPK] = {{0, 1, 2}, {3, -1, 0}, {-1, -1, -1}, {2, 2, 1}, {1, 3, 0}};
  float shares[TOKENS * TOPK];
  for (int i = 0; i < TOKENS * TOPK; ++i) shares[i] = 1 / (float)(i + 3);
  const afdlink_tensor x = {values, AFDLINK_FLOAT32, 2, {TOKENS, HIDDEN}};
  const afdlink_tensor ids = {chosen, AFDLINK_INT32, 2, {TOKENS, TOPK}};
  const afdlink_tensor weights = {shares, AFDLINK_FLOAT32, 2, {TOKENS, TOPK}};
  const afdlink_tensor out = {result, AFDLINK_FLOAT32, 2, {TOKENS, HIDDEN}};

  check(afdlink_dispatch(attention, NULL, 0, 0, &x, &ids, &weights, NULL));
  afdlink_batch* batch = NULL;
  check(afdlink_receive(ffn, NULL, NULL, &batch));
  serve(ffn, batch);
  afdlink_batch_free(batch);
  check(afdlink_combine(attention, NULL, 0, &out, AFDLINK_DEFAULT));
}

static int32_t echo(afdlink_rank* attention, afdlink_rank* ffn, int32_t number) {
  const afdlink_tensor request = {&number, AFDLINK_INT32, 0, {0}};
  check(afdlink_send(attention, NULL, 1, 0, &request, 1, NULL, AFDLINK_DEFAULT));
  afdlink_batch* batch = NULL;
  check(afdlink_receive(ffn, NULL, NULL, &batch));
  check(afdlink_respond_dense(ffn, NULL, batch, batch->messages, batch->request_count));
  afdlink_batch_free(batch);
  int32_t answer = 0;
  const afdlink_message reply = {0, 1, {{&answer, AFDLINK_INT32, 0, {0}}}};
  check(afdlink_wait(attention, NULL, 1, &reply, 1, AFDLINK_DEFAULT));
  return answer;
}

int main(int argc, char** argv) {
  afdlink_group group = AFDLINK_GROUP_INIT;
  group.name = argc > 2 ? argv[2] : "example";
  group.hidden = HIDDEN;
  group.max_tokens = TOKENS;
  group.dtype = "float32";
  group.experts = EXPERTS;
  group.topk = TOPK;
  afdlink_options options = AFDLINK_OPTIONS_INIT;
  options.socket = argc > 1 ? argv[1] : NULL;
  afdlink_rank* attention = NULL;
  afdlink_rank* ffn = NULL;
  check(afdlink_attention_open(&group, 0, &options, &attention));
  check(afdlink_ffn_open(&group, 0, &options, &ffn));

  uint32_t gathered[TOKENS * HIDDEN];
  uint32_t fused[TOKENS * HIDDEN];
  route(attention, ffn, serve_gathered, gathered);
  route(attention, ffn, serve_fused, fused);
  float first = 0;
  memcpy(&first, fused, sizeof first);
  printf("the echo is %d; the first value is %.4f; the fused kernel gives %s bits\n", echo(attention, ffn, 42), first,
         memcmp(gathered, fused, sizeof fused) == 0 ? "the same" : "other");
  afdlink_free(ffn);
  afdlink_free(attention);
  return 0;
}
