"""Both roles on the service's inline socket. Each line of input is sent through them, and printed."""

import sys

from inline_client import Rank, Tensor

group = {"name": "inline", "attention_ranks": 1, "ffn_ranks": 1, "hidden": 8, "max_tokens": 8}
attention = Rank("/run/afdlink/server.sock", group, "attention", 0)
ffn = Rank("/run/afdlink/server.sock", group, "ffn", 0)
attention.call("wait_ready")
for line in sys.stdin.buffer:
    attention.call("send", [Tensor("uint8", [len(line)], line)])
    batch = ffn.call("receive")
    ffn.call("respond", batch=batch["batch"], messages=batch["messages"])
    print(attention.call("wait")["messages"][0][0].data.decode(), end="", flush=True)
