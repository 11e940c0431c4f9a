from dataclasses import dataclass


@dataclass(frozen=True)
class PairTimings:
    """Seconds on the way to one FFN rank and back, in its queue, and in its computation."""

    wire: float
    queue: float
    compute: float


@dataclass(frozen=True)
class Timings:
    """Where the seconds of one exchange went. `total` includes what the caller did between its two calls."""

    pack: float
    ffn: dict[int, PairTimings]
    combine: float
    total: float
