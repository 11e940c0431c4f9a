"""How the vLLM connector uses afdlink. Nothing here needs vLLM.

Each FFN rank serves a run of attention ranks, with which it has a dense group of its own, so that it holds reply blocks
only for them. One more group, on the CPU, carries each step's control message.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._attention import Attention
from ._errors import InvalidArgument, PeerLost, Unavailable
from ._ffn import Batch, Ffn
from ._group import Group
from ._library import Registry, custom_op, order_on
from ._rank import MemoryChoice

MICRO_BATCHES = 2
SPARE_BYTES = 64 << 10  # For a control message, and for the gaps between a request's tensors.

_Rank = TypeVar("_Rank", Attention, Ffn)


@dataclass(frozen=True)
class Options:
    """The plugin's `connector_extra_config`. None stands for a default that comes from vLLM's configuration."""

    group: str | None = None
    socket: str | None = None
    device: str | None = None
    memory: MemoryChoice = "auto"
    max_tokens: int | None = None
    timeout: float = 600.0

    @classmethod
    def parse(cls, raw: Mapping[str, Any] | None) -> Self:
        names = [field.name for field in fields(cls)]
        for name, value in (raw or {}).items():
            if name not in names:
                raise InvalidArgument(f"connector_extra_config has {name!r}; afdlink takes {', '.join(names)}")
            if name in ("max_tokens", "timeout"):
                kind = "integer" if name == "max_tokens" else "number"
                if type(value) not in (int, float if kind == "number" else int) or not value > 0:
                    raise InvalidArgument(f"{name} in connector_extra_config is {value!r}, not a positive {kind}")
            elif not isinstance(value, str):
                raise InvalidArgument(f"{name} in connector_extra_config is {value!r}, not a string")
        return cls(**(raw or {}))


@dataclass(frozen=True)
class Deployment:
    """What the ranks of both roles must agree on."""

    name: str
    attention_ranks: int
    ffn_ranks: int
    hidden: int
    dtype: torch.dtype
    experts: int
    max_tokens: int

    def __post_init__(self) -> None:
        if not 0 < self.ffn_ranks <= self.attention_ranks:
            raise InvalidArgument(
                f"each of the {self.ffn_ranks} FFN ranks needs an attention rank, and there are {self.attention_ranks}"
            )

    def ffn_of(self, attention_rank: int) -> int:
        return attention_rank * self.ffn_ranks // self.attention_ranks

    def senders(self, ffn_rank: int) -> range:
        first, end = (-(-rank * self.attention_ranks // self.ffn_ranks) for rank in (ffn_rank, ffn_rank + 1))
        return range(first, end)

    def dp_ranks(self, ffn_rank: int, dp_size: int) -> list[int]:
        """Each sender's data-parallel rank. The tensor-parallel ranks within one have the same tokens."""
        if dp_size == 0 or self.attention_ranks % dp_size != 0:
            raise InvalidArgument(f"{dp_size} token counts do not divide among {self.attention_ranks} attention ranks")
        return [sender * dp_size // self.attention_ranks for sender in self.senders(ffn_rank)]

    def rows(self, ffn_rank: int, counts: Sequence[int]) -> list[int]:
        """Each sender's rows. One without tokens sends a row all the same, since the plugin refuses empty ones."""
        return [max(1, counts[dp_rank]) for dp_rank in self.dp_ranks(ffn_rank, len(counts))]

    def rows_across_ffn_dp(self, counts: Sequence[int], tp_size: int) -> list[int]:
        """The rows of each data-parallel rank of an FFN server that has `tp_size` ranks in each."""
        for rank in range(self.ffn_ranks):
            first = rank - rank % tp_size
            if self.dp_ranks(rank, len(counts)) != self.dp_ranks(first, len(counts)):
                raise InvalidArgument(
                    f"FFN ranks {first} and {rank} are tensor-parallel, but would get different tokens; "
                    "give the FFN server --tensor-parallel-size 1, or the attention server's parallel sizes"
                )
        return [sum(self.rows(rank, counts)) for rank in range(0, self.ffn_ranks, tp_size)]

    def control_group(self) -> Group:
        ranks = (self.attention_ranks, self.ffn_ranks)
        return Group(f"{self.name}.control", *ranks, 1, 1, stages=1, request_bytes=SPARE_BYTES, reply_bytes=64)

    def data_group(self, ffn_rank: int) -> Group:
        states = self.max_tokens * self.hidden * self.dtype.itemsize
        logits = self.max_tokens * self.experts * torch.float32.itemsize
        return Group(
            f"{self.name}.ffn{ffn_rank}",
            len(self.senders(ffn_rank)),
            1,
            self.hidden,
            self.max_tokens,
            MICRO_BATCHES,
            self.dtype,
            request_bytes=states + logits + SPARE_BYTES,
        )


class _Link(Generic[_Rank]):
    """A worker's ranks in the two groups, and the shapes of its current step."""

    def __init__(self, deployment: Deployment, options: Options, ffn_rank: int) -> None:
        self.deployment = deployment
        self._options = options
        self._ffn_rank = ffn_rank
        self._senders = deployment.senders(ffn_rank)
        self._rows: dict[int, list[int]] = {}
        self._ranks: tuple[_Rank, _Rank] | None = None

    @property
    def is_open(self) -> bool:
        return self._ranks is not None

    def close(self) -> None:
        ranks, self._ranks = self._ranks, None
        for rank in ranks or ():
            rank.close()

    def expect(self, counts: Mapping[int, Sequence[int]]) -> None:
        """Takes a step's token counts: for each micro-batch, one per data-parallel attention rank."""
        most = self.deployment.max_tokens
        for stage, own in counts.items():
            if not 0 <= stage < MICRO_BATCHES:
                raise InvalidArgument(f"a step has micro-batch {stage}, and there are only {MICRO_BATCHES}")
            if not all(0 <= count <= most for count in own):
                raise InvalidArgument(f"a step has {list(own)} tokens, and max_tokens is {most}")
        self._rows = {stage: self.deployment.rows(self._ffn_rank, own) for stage, own in counts.items()}

    def _attach(self, role: type[_Rank], control_rank: int, data_rank: int) -> None:
        if self.is_open:
            return
        socket, timeout = self._options.socket, self._options.timeout
        with ExitStack() as undo:
            control = undo.enter_context(role(self.deployment.control_group(), control_rank, socket, timeout=timeout))
            group, device = self.deployment.data_group(self._ffn_rank), self._options.device or "cpu"
            data = undo.enter_context(role(group, data_rank, socket, device, timeout, memory=self._options.memory))
            data.wait_ready()
            undo.pop_all()
        self._ranks = (control, data)

    def _attached(self) -> tuple[_Rank, _Rank]:
        if (ranks := self._ranks) is None:
            raise Unavailable("the connector is closed, or init_afd_connector has not been called")
        return ranks

    def _rows_of(self, stage: int) -> list[int]:
        if stage not in self._rows:
            raise InvalidArgument(f"the step's control message has no token counts for micro-batch {stage}")
        return self._rows[stage]


class AttentionLink(_Link[Attention]):
    """`current_stage` gives the calling thread's micro-batch.

    vLLM compiles a model once and runs it on both threads without guards, so a stage that was traced would be wrong on
    one of them. The ops therefore ask for it, and look at the number of tokens, only when they run.
    """

    def __init__(self, deployment: Deployment, options: Options, rank: int, current_stage: Callable[[], int]) -> None:
        super().__init__(deployment, options, deployment.ffn_of(rank))
        self._rank = rank
        self._current_stage = current_stage
        self._key = _links.add("vllm", self)
        self._announced = False
        self._unacknowledged = False

    def open(self) -> None:
        self._attach(Attention, self._rank, self._senders.index(self._rank))
        self._order = order_on(self._attached()[1].device)

    def close(self) -> None:
        super().close()
        self._announced = self._unacknowledged = False

    def announce(self, message: bytes) -> None:
        """Sends a step's control message. The caller may be one step ahead of the FFN rank."""
        control, data = self._attached()
        data.check()  # A replayed graph has no other way to report a failure.
        if self._unacknowledged:
            self._unacknowledged = False
            control.wait(stage=0)
        control.send([torch.frombuffer(bytearray(message), dtype=torch.uint8)], to=[self._ffn_rank])
        if self._announced:
            self._unacknowledged = True
        else:  # A newcomer's rows must not fall into a step that its predecessor began.
            control.wait(stage=0)
            self._announced = True

    def send(self, hidden_states: Tensor, router_logits: Tensor | None, stage: int, layer: int) -> None:
        if is_dynamo_compiling():
            _vllm_send(self._order, self._key, hidden_states, router_logits, layer)
            return
        _, data = self._attached()
        tensors = [hidden_states] if router_logits is None else [hidden_states, router_logits]
        rows = self._rows_of(stage)[data.rank]
        for tensor in tensors:
            if max(1, len(tensor)) != rows:
                raise InvalidArgument(f"micro-batch {stage} has {len(tensor)} tokens, and the step announced {rows}")
        data.send([_with_a_row(tensor) for tensor in tensors], stage, layer)

    def wait(self, out: Tensor, stage: int) -> None:
        if is_dynamo_compiling():
            _vllm_wait(self._order, self._key, out)
            return
        _, data = self._attached()
        place = _with_a_row(out).contiguous()
        data.wait(out={0: [place]}, stage=stage)
        if place is not out:
            out.copy_(place[: len(out)])


def _with_a_row(tensor: Tensor) -> Tensor:
    return tensor if len(tensor) > 0 else tensor.new_zeros(1, *tensor.shape[1:])


_links: Registry[AttentionLink] = Registry()


# The hidden states order these two around the plugin's yield to the other thread, which also claims to write to them.
@custom_op("order", "hidden_states")
def _vllm_send(order: Tensor, key: str, hidden_states: Tensor, router_logits: Tensor | None, layer: int) -> None:
    link = _links[key]
    link.send(hidden_states, router_logits, link._current_stage(), layer)


@custom_op("order", "out")
def _vllm_wait(order: Tensor, key: str, out: Tensor) -> None:
    link = _links[key]
    link.wait(out, link._current_stage())


class Received(NamedTuple):
    hidden_states: Tensor
    router_logits: Tensor | None
    rows: list[int]  # Of each sender.
    batch: Batch


class FfnLink(_Link[Ffn]):
    def open(self) -> None:
        self._attach(Ffn, self._ffn_rank, 0)

    def next_step(self) -> bytes:
        """Returns the next control message, however long that takes. The attention server may restart meanwhile."""
        control, data = self._attached()
        data.check()  # A replayed graph has no other way to report a failure.
        while True:
            try:
                batch = control.receive(0, self._senders, timeout=math.inf)
                break
            except PeerLost:
                control.wait_ready(math.inf)
                data.wait_ready(math.inf)
        messages = {tensors[0].numpy().tobytes() for tensors in batch.tensors.values()}
        _expect_all(control, batch, self._senders, self._senders)
        if len(messages) > 1:
            reason = f"attention ranks {batch.senders} announce different steps: {sorted(messages)}"
            control.fail(batch, reason)
            raise InvalidArgument(reason)
        control.respond(batch, {sender: [] for sender in batch.senders})
        return messages.pop()

    def receive(self, stage: int, logits: tuple[int, torch.dtype] | None = None) -> Received:
        """Gathers the senders' rows, in rank order. `logits` is the width and dtype of their router logits, if any."""
        _, data = self._attached()
        rows = self._rows_of(stage)
        columns = [(self.deployment.hidden, self.deployment.dtype), *([] if logits is None else [logits])]
        tensors = [torch.empty((sum(rows), width), dtype=dtype, device=data.device) for width, dtype in columns]
        out = dict(enumerate(zip(*(tensor.split_with_sizes(rows) for tensor in tensors), strict=True)))
        batch = data.receive(stage, list(out), out=out)
        _expect_all(data, batch, range(len(rows)), self._senders)
        return Received(tensors[0], None if logits is None else tensors[1], rows, batch)

    def respond(self, received: Received, y: Tensor) -> None:
        _, data = self._attached()
        like = received.hidden_states
        if (y.shape, y.dtype) != (like.shape, like.dtype):
            raise InvalidArgument(f"the FFN's output is {y.dtype} {list(y.shape)}, not {like.dtype} {list(like.shape)}")
        data.respond(received.batch, {sender: [own] for sender, own in enumerate(y.split_with_sizes(received.rows))})


def _expect_all(ffn: Ffn, batch: Batch, senders: range, attention_ranks: range) -> None:
    """Fails a batch that lacks a sender. On a GPU the host cannot tell, so there the next control message fails."""
    if missing := [rank for sender, rank in zip(senders, attention_ranks, strict=True) if sender not in batch.tensors]:
        reason = f"attention ranks {missing} are lost or out of step; restart both servers"
        ffn.fail(batch, reason)
        raise PeerLost(reason)
