"""Moves activations between the attention ranks and the FFN ranks of a disaggregated MoE model."""

from ._attention import Attention
from ._cluster import Cluster, local_cluster
from ._errors import Error, InvalidArgument, PeerLost, RemoteError, SpecMismatch, Timeout, Unavailable
from ._ffn import Batch, Ffn
from ._group import Group, Moe
from ._native import Handle
from ._plan import Offsets, Plan, RowFormat, allocate_offsets
from ._timings import PairTimings, Timings

__all__ = [
    "Attention",
    "Batch",
    "Cluster",
    "Error",
    "Ffn",
    "Group",
    "Handle",
    "InvalidArgument",
    "Moe",
    "Offsets",
    "PairTimings",
    "PeerLost",
    "Plan",
    "RemoteError",
    "RowFormat",
    "SpecMismatch",
    "Timeout",
    "Timings",
    "Unavailable",
    "allocate_offsets",
    "local_cluster",
]
