/* The dispatch plan: where the rows of one routed batch lie, where each goes, and where its reply belongs.
 *
 * This is C99, and also a device header for CUDA and HIP. afdlink's own permute and reduce are written on it. For a GPU
 * rank, pass the struct to a kernel by value: what it points to is on the device, and is valid in the stream's order.
 * Fields are only ever added at the end. */
#ifndef AFDLINK_PLAN_H
#define AFDLINK_PLAN_H

/* NOLINTBEGIN(modernize-*) */
#include <stdint.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define AFDLINK_INLINE static inline __attribute__((host, device))
#else
#define AFDLINK_INLINE static inline
#endif

/* A token's row in a request is its values, and then at scales_offset its scales. A reply's row is `hidden` values. */
typedef struct afdlink_row_format {
  uint64_t value_bytes;
  uint64_t scales_offset;
  uint64_t scale_bytes;
  uint64_t row_stride;
  uint64_t reply_row_bytes;
} afdlink_row_format;

/* One attention rank's part of the batch. */
typedef struct afdlink_blocks {
  const char* rows; /* Its request's rows. Only those of tokens that have an expert here are valid. */
  char* reply;      /* Where its reply goes. Null if it no longer wants one. */
  int32_t tokens;   /* Zero if it is not in the batch. */
  int32_t reply_rows;
} afdlink_blocks;

typedef struct afdlink_source {
  int32_t sender; /* -1 for padding. */
  int32_t token;
} afdlink_source;

typedef struct afdlink_plan {
  afdlink_row_format format;
  int32_t senders; /* The group's attention ranks. */
  int32_t max_tokens;
  int32_t topk;
  int32_t experts;        /* Local ones. */
  afdlink_blocks* blocks; /* [senders] */

  /* Each of these is [senders][max_tokens][topk], and set for a sender's first `tokens`. */
  int32_t* local_ids; /* -1 where the expert is another rank's, or there is none. */
  float* weights;
  int32_t* token_offsets; /* The row of the batch, or -1. */

  int32_t* reply_rows;     /* [senders][max_tokens]: the token's row in its sender's reply, or -1. */
  afdlink_source* sources; /* [rows]: set for each expert's rows and their padding. */
  int64_t* offsets;        /* [experts]: each one's first row. */
  int64_t* counts;
  int64_t rows; /* With padding. On a GPU, the most that there can be. */
} afdlink_plan;

/* Where (sender, token) is in reply_rows, and where (sender, token, k) is in local_ids, weights and token_offsets. */
AFDLINK_INLINE int64_t afdlink_plan_token(const afdlink_plan* plan, int32_t sender, int32_t token) {
  return (int64_t)sender * plan->max_tokens + token;
}
AFDLINK_INLINE int64_t afdlink_plan_pick(const afdlink_plan* plan, int32_t sender, int32_t token, int32_t k) {
  return afdlink_plan_token(plan, sender, token) * plan->topk + k;
}

/* The token's row, in its sender's block. It starts on a multiple of 64 bytes. */
AFDLINK_INLINE const char* afdlink_plan_row(const afdlink_plan* plan, int32_t sender, int32_t token) {
  return plan->blocks[sender].rows + (uint64_t)token * plan->format.row_stride;
}

/* Where the weighted sum of the token's local experts goes. Null if it has none, or no reply is wanted. */
AFDLINK_INLINE char* afdlink_plan_reply(const afdlink_plan* plan, int32_t sender, int32_t token) {
  const afdlink_blocks* blocks = &plan->blocks[sender];
  const int32_t row = token < blocks->tokens ? plan->reply_rows[afdlink_plan_token(plan, sender, token)] : -1;
  return row < 0 || !blocks->reply ? 0 : blocks->reply + (uint64_t)row * plan->format.reply_row_bytes;
}

/* NOLINTEND(modernize-*) */
#endif
