"""One routed exchange between two nodes. Both ranks are in this process only to keep the example short."""

import torch

import afdlink

moe = afdlink.Moe(experts=4, topk=2)
group = afdlink.Group("tiny", attention_ranks=1, ffn_ranks=1, hidden=8, max_tokens=16, dtype="float32", moe=moe)

with (
    afdlink.local_cluster(nodes=2) as cluster,
    afdlink.Attention(group, 0, cluster.sockets[0]) as attention,
    afdlink.Ffn(group, 0, cluster.sockets[1]) as ffn,
):
    x = torch.ones(1, 8)
    handle = attention.dispatch(x, topk_ids=torch.tensor([[1, 3]]), topk_weights=torch.tensor([[0.5, 0.5]]))

    batch = ffn.receive()  # Rows, expert by expert.
    expert_of_row = batch.experts.repeat_interleave(batch.counts)
    ffn.respond(batch, batch.tokens * expert_of_row[:, None])  # Expert e multiplies by e.

    print(attention.combine(handle))  # 0.5 * 1 + 0.5 * 3
