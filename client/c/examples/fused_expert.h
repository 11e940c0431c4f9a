/* An expert kernel that uses only the dispatch plan: it reads each token in its sender's block, and writes the weighted
 * sum into the reply, with no permuted copy. Expert e multiplies float32 rows by e + 1. The same source is C and CUDA.
 *
 * It adds in k order from zero, so without fused multiply-adds it gives the bits of `respond`. */
#ifndef FUSED_EXPERT_H
#define FUSED_EXPERT_H

#include <afdlink/plan.h>

/* Does values `first`, `first + step`, and so on of one token. `experts` has each local expert's id. */
AFDLINK_INLINE void fused_expert(const afdlink_plan* plan, const int32_t* experts, int32_t sender, int32_t token,
                                 uint32_t first, uint32_t step) {
  float* reply = (float*)afdlink_plan_reply(plan, sender, token);
  if (!reply) return;
  const float* x = (const float*)afdlink_plan_row(plan, sender, token);
  for (uint32_t i = first; i < plan->format.reply_row_bytes / sizeof(float); i += step) {
    float sum = 0;
    for (int32_t k = 0; k < plan->topk; ++k) {
      const int64_t pick = afdlink_plan_pick(plan, sender, token, k);
      const int32_t local = plan->local_ids[pick];
      if (local >= 0) sum += plan->weights[pick] * (x[i] * (float)(experts[local] + 1));
    }
    reply[i] = sum;
  }
}

#ifdef __CUDACC__
/* Launch it with a grid of (plan.max_tokens, plan.senders), between afdlink_receive_into and afdlink_commit. */
__global__ void fused_experts(afdlink_plan plan, const int32_t* experts) {
  fused_expert(&plan, experts, blockIdx.y, blockIdx.x, threadIdx.x, blockDim.x);
}
#endif

#endif
