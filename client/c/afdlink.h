/* afdlink's C ABI. docs/c.md is its manual, and the calls mean what they do in docs/api.md.
 *
 * Within one major version of libafdlink.so, functions are only added, and fields only at the end of structs that start
 * with their `size`. Start those from their _INIT, so that a field which you do not set has its default. */
#ifndef AFDLINK_H
#define AFDLINK_H

/* NOLINTBEGIN(modernize-*) */
#include <afdlink/plan.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- Errors. A call that returns a status leaves its outputs alone unless it succeeds. */

typedef enum afdlink_status {
  AFDLINK_OK,
  AFDLINK_INVALID_ARGUMENT,
  AFDLINK_TIMEOUT,
  AFDLINK_PEER_LOST,
  AFDLINK_REMOTE_ERROR,
  AFDLINK_SPEC_MISMATCH,
  AFDLINK_UNAVAILABLE
} afdlink_status;

/* What this thread's last failed call has to say. It is valid until its next failure. */
const char* afdlink_error(void);
const char* afdlink_version(void);

/* ---- Tensors: contiguous, row-major memory on the rank's device */

typedef struct afdlink_dtype { /* As in DLPack. */
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
} afdlink_dtype;

/* clang-format off */
#define AFDLINK_INT32 {0, 32, 1}
#define AFDLINK_INT64 {0, 64, 1}
#define AFDLINK_UINT8 {1, 8, 1}
#define AFDLINK_FLOAT16 {2, 16, 1}
#define AFDLINK_FLOAT32 {2, 32, 1}
#define AFDLINK_BFLOAT16 {4, 16, 1}
#define AFDLINK_FLOAT8_E4M3 {10, 8, 1}
/* clang-format on */

typedef struct afdlink_tensor {
  void* data;
  afdlink_dtype dtype;
  int32_t ndim;
  int64_t shape[8];
} afdlink_tensor;

/* The tensors of a dense exchange that come from, or go to, one rank. */
typedef struct afdlink_message {
  int32_t rank;
  int32_t count;
  afdlink_tensor tensors[8];
} afdlink_message;

/* ---- Groups. A string that is null has its default. */

typedef struct afdlink_group {
  size_t size;
  const char* name;
  int32_t attention_ranks;
  int32_t ffn_ranks;
  int32_t hidden;
  int32_t max_tokens;
  int32_t stages;
  int32_t experts; /* Zero for a group that has only the dense exchange. */
  int32_t topk;
  const char* dtype;
  const char* wire;
  const char* activation;
  /* FFN rank f has the experts placement[placement_starts[f]] up to placement[placement_starts[f + 1]]. */
  const int32_t* placement;
  const int32_t* placement_starts;
  int64_t request_bytes; /* -1 for the default. */
  int64_t reply_bytes;
  /* For each FFN rank, a number from 0 to 63 that it shares with the others of its reduce group, or -1 for none. */
  const int32_t* reduce_groups;
} afdlink_group;

#define AFDLINK_GROUP_INIT \
  { sizeof(afdlink_group), 0, 1, 1, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, -1, -1, 0 }

typedef enum afdlink_layout { AFDLINK_CONTIGUOUS, AFDLINK_MASKED, AFDLINK_TOKENS } afdlink_layout;

/* The most rows that a batch on this FFN rank can have. */
afdlink_status afdlink_capacity(const afdlink_group* group, int32_t ffn_rank, afdlink_layout layout, int32_t align,
                                int64_t* rows);
afdlink_status afdlink_get_row_format(const afdlink_group* group, afdlink_row_format* format);
/* The token-offset allocator behind every batch, on a plan of your own in host memory. From each sender's `tokens` and
 * `local_ids` it sets the other arrays and `rows`. `sources` must have room for the layout's capacity. */
afdlink_status afdlink_allocate_offsets(afdlink_plan* plan, afdlink_layout layout, int32_t align);

/* ---- Ranks. A timeout is in seconds, and may be infinite. A stream is a cudaStream_t or hipStream_t; a CPU rank
 * ignores it. */

#define AFDLINK_DEFAULT (-1) /* For a timeout, a limit, a stage or a count of ranks. */

typedef struct afdlink_options {
  size_t size;
  const char* socket;
  const char* device; /* "cpu", "cuda:0" or "hip:0" */
  const char* memory;
  double timeout;
  int64_t max_batch_rows; /* These three are an FFN rank's. */
  double linger;
  double sum_wait;
} afdlink_options;

#define AFDLINK_OPTIONS_INIT \
  { sizeof(afdlink_options), 0, 0, 0, AFDLINK_DEFAULT, AFDLINK_DEFAULT, AFDLINK_DEFAULT, AFDLINK_DEFAULT }

typedef struct afdlink_rank afdlink_rank;

/* `options` may be null. */
afdlink_status afdlink_attention_open(const afdlink_group* group, int32_t rank, const afdlink_options* options,
                                      afdlink_rank** result);
afdlink_status afdlink_ffn_open(const afdlink_group* group, int32_t rank, const afdlink_options* options,
                                afdlink_rank** result);
afdlink_status afdlink_wait_ready(afdlink_rank* rank, double timeout);
afdlink_status afdlink_check(afdlink_rank* rank);
/* Any thread may close a rank, which wakes its waiters. Free it once no call is running, and its batches are freed. */
afdlink_status afdlink_close(afdlink_rank* rank);
void afdlink_free(afdlink_rank* rank);

/* ---- Attention. A stage has one request at a time, so the stage names it. */

/* `scales` is null unless `x` is quantised already. */
afdlink_status afdlink_dispatch(afdlink_rank* rank, void* stream, int32_t stage, int32_t layer, const afdlink_tensor* x,
                                const afdlink_tensor* ids, const afdlink_tensor* weights, const afdlink_tensor* scales);
afdlink_status afdlink_combine(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_tensor* out,
                               double timeout);

/* With a `to_count` of AFDLINK_DEFAULT it goes to every FFN rank. */
afdlink_status afdlink_send(afdlink_rank* rank, void* stream, int32_t stage, int32_t layer,
                            const afdlink_tensor* tensors, int32_t count, const int32_t* to, int32_t to_count);
/* Copies the replies into `out`, which has a message for each rank that was sent to. */
afdlink_status afdlink_wait(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_message* out, int32_t count,
                            double timeout);
/* Gives the replies where they lie, read-only, until the stage's next call. On a GPU it blocks, tells only their
 * shapes, and leaves the request open for afdlink_wait. */
afdlink_status afdlink_wait_borrowed(afdlink_rank* rank, void* stream, int32_t stage, const afdlink_message** replies,
                                     int32_t* count, double timeout);
/* Points each tensor's `data` at room in the stage's block. Sending them then copies nothing. */
afdlink_status afdlink_reserve_request(afdlink_rank* rank, int32_t stage, afdlink_tensor* tensors, int32_t count);
afdlink_status afdlink_cancel(afdlink_rank* rank, void* stream, int32_t stage);

/* In seconds. The arrays are by FFN rank, and zero for those that are not in `ranks`. */
typedef struct afdlink_timings {
  double pack;
  double combine;
  double total;
  uint64_t ranks; /* A bit for each that replied. */
  double wire[64];
  double queue[64];
  double compute[64];
} afdlink_timings;

/* Of the stage's last request, once that has finished. */
afdlink_status afdlink_get_timings(afdlink_rank* rank, int32_t stage, afdlink_timings* timings);

/* ---- FFN */

typedef struct afdlink_receive_options {
  size_t size;
  double timeout;
  const int32_t* senders;
  int32_t sender_count;
  int32_t stage; /* AFDLINK_DEFAULT serves on arrival. */
  int32_t layout;
  int32_t align;
  int32_t column_major_scales;
  int32_t max_tokens; /* These three are for afdlink_receive_into. */
  int32_t layer;
  int32_t only_layer; /* Whether `layer` counts. */
} afdlink_receive_options;

#define AFDLINK_RECEIVE_OPTIONS_INIT                                                                                 \
  {                                                                                                                  \
    sizeof(afdlink_receive_options), AFDLINK_DEFAULT, 0, AFDLINK_DEFAULT, AFDLINK_DEFAULT, AFDLINK_CONTIGUOUS, 1, 0, \
        AFDLINK_DEFAULT, 0, 0                                                                                        \
  }

/* Where a batch goes. A tensor whose `data` is null is left out, but a GPU rank needs `index`. */
typedef struct afdlink_destination {
  size_t size;
  afdlink_tensor tokens;
  afdlink_tensor scales;
  afdlink_tensor m_indices;
  afdlink_tensor topk_ids;
  afdlink_tensor topk_weights;
  afdlink_tensor sources; /* On a GPU, to use the batch's plan. */
  afdlink_tensor index;   /* int64: offsets and counts by local expert, live by attention rank, and the layer. */
  const afdlink_message* messages; /* Not null for a dense batch: one for each sender that may be in it. */
  int32_t message_count;
} afdlink_destination;

#define AFDLINK_DESTINATION_INIT \
  { .size = sizeof(afdlink_destination) }

typedef struct afdlink_request {
  int32_t sender;
  int32_t stage;
  int32_t layer;
} afdlink_request;

/* The library's own, so it may grow. What it points to lives as long as it does. */
typedef struct afdlink_batch {
  int32_t routed;
  int32_t layer;
  int32_t request_count;
  int32_t expert_count;
  const afdlink_request* requests; /* In rank order. */
  /* Dense: one for each request. On the CPU they are borrowed, read-only, until it is answered. */
  const afdlink_message* messages;
  /* Routed: */
  int64_t rows;
  const int32_t* experts;
  const int64_t* offsets; /* On a GPU these two are null; see `index`. */
  const int64_t* counts;
} afdlink_batch;

/* Blocks until there is a batch. `options` may be null. Then read it, use its plan, or put it back. */
afdlink_status afdlink_receive(afdlink_rank* rank, void* stream, const afdlink_receive_options* options,
                               afdlink_batch** result);
/* The dtypes and shapes of the tensors that a batch has, or with no batch, the largest that `options` can give. */
afdlink_status afdlink_get_shapes(afdlink_rank* rank, const afdlink_receive_options* options,
                                  const afdlink_batch* batch, afdlink_destination* shapes);
afdlink_status afdlink_read(afdlink_rank* rank, void* stream, afdlink_batch* batch,
                            const afdlink_destination* destination);
afdlink_status afdlink_put_back(afdlink_rank* rank, afdlink_batch* batch);
/* For a GPU rank: a lockstep batch that the GPU forms and reads, which can be captured. Only `routed` and `rows` are
 * set. */
afdlink_status afdlink_receive_into(afdlink_rank* rank, void* stream, const afdlink_receive_options* options,
                                    const afdlink_destination* destination, afdlink_batch** result);

afdlink_status afdlink_respond(afdlink_rank* rank, void* stream, afdlink_batch* batch, const afdlink_tensor* y);
afdlink_status afdlink_respond_dense(afdlink_rank* rank, void* stream, afdlink_batch* batch,
                                     const afdlink_message* replies, int32_t count);
afdlink_status afdlink_reserve_reply(afdlink_rank* rank, afdlink_batch* batch, int32_t sender, afdlink_tensor* tensors,
                                     int32_t count);
afdlink_status afdlink_fail(afdlink_rank* rank, void* stream, afdlink_batch* batch, const char* reason);
/* For a kernel that reads the senders' blocks and writes their replies itself. afdlink_commit then sends them. */
afdlink_status afdlink_get_plan(afdlink_rank* rank, afdlink_batch* batch, const afdlink_plan** plan);
afdlink_status afdlink_commit(afdlink_rank* rank, void* stream, afdlink_batch* batch);
void afdlink_batch_free(afdlink_batch* batch);

/* Sets `count` to the number of open requests that have no answer, and lists the first `room` of them. */
afdlink_status afdlink_pending(afdlink_rank* rank, afdlink_request* requests, int32_t room, int32_t* count);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
#endif
