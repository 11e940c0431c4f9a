"""A client of afdlink's inline socket API (docs/socket.md), in Python's standard library alone."""

import json
import math
import re
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

PREFIX = struct.Struct("<4sIQ")


class Tensor(NamedTuple):
    dtype: str
    shape: Sequence[int]
    data: bytes | bytearray | memoryview


class Error(Exception):
    """args: the error's name, such as "Timeout", and its message."""


def size_of(dtype: str, shape: Sequence[int]) -> int:
    if dtype.startswith("dlpack:"):
        bits = math.prod(map(int, dtype.split(":")[2:]))
    else:
        bits = 8 if dtype in ("bool", "float4_e2m1fn_x2") else int(re.findall(r"\d+", dtype)[0])
    return (bits * math.prod(shape) + 7) // 8


class Rank:
    def __init__(self, server_socket: str, group: Mapping[str, Any], role: str, rank: int, **options: Any) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(server_socket + ".inline")
        self.call("attach", version=1, group=group, role=role, rank=rank, **options)

    def call(
        self,
        op: str,
        tensors: Sequence[Tensor] | None = None,
        messages: Mapping[int, Sequence[Tensor]] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """Returns the reply. Its tensors are a list, or a dict if they have names, and its messages a dict by rank."""
        payload: list[memoryview] = []

        def describe(own: Sequence[Tensor]) -> list[dict[str, Any]]:
            payload.extend([memoryview(tensor.data).cast("B") for tensor in own if len(tensor.data)])
            return [{"dtype": tensor.dtype, "shape": list(tensor.shape)} for tensor in own]

        if tensors is not None:
            fields["tensors"] = describe(tensors)
        if messages is not None:
            fields["messages"] = [{"rank": rank, "tensors": describe(own)} for rank, own in messages.items()]
        text = json.dumps({"op": op} | fields).encode()
        self.socket.sendall(PREFIX.pack(b"afdi", len(text), sum(map(len, payload))) + text)
        for piece in payload:
            self.socket.sendall(piece)
        return self.read_reply()

    def read_reply(self) -> dict[str, Any]:
        _, text_bytes, _ = PREFIX.unpack(self._read(PREFIX.size))
        reply: dict[str, Any] = json.loads(self._read(text_bytes))
        if "error" in reply:
            raise Error(reply["error"], reply["message"])

        def read(entry: Mapping[str, Any]) -> Tensor:
            return Tensor(entry["dtype"], entry["shape"], self._read(size_of(entry["dtype"], entry["shape"])))

        if "messages" in reply:
            reply["messages"] = {one["rank"]: list(map(read, one["tensors"])) for one in reply["messages"]}
        elif reply.get("kind") == "routed":
            reply["tensors"] = {entry["name"]: read(entry) for entry in reply["tensors"]}
        elif "tensors" in reply:
            reply["tensors"] = list(map(read, reply["tensors"]))
        return reply

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        left = memoryview(data)
        while left:
            received = self.socket.recv_into(left)
            if received == 0:
                raise ConnectionError("the server closed the connection")
            left = left[received:]
        return data

    def close(self) -> None:
        self.socket.close()
