"""The inline socket API, through a client in the standard library alone, against native ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from conftest import EXECUTABLE, ROOT, eventually
from inline_client import PREFIX, Error, Rank, Tensor

import afdlink

MOE = {"experts": 5, "topk": 2, "wire": "fp8_e4m3"}


def spec(name):
    return {"name": name, "attention_ranks": 1, "ffn_ranks": 1, "hidden": 4096, "max_tokens": 64, "moe": MOE}


def native_group(name):
    return afdlink.Group(**spec(name) | {"moe": afdlink.Moe(**MOE)})


def inline(tensor):
    data = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return Tensor(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), data)


def routed_input(tokens):
    return torch.randn(tokens, 4096).bfloat16(), torch.randint(-1, 5, (tokens, 2)), torch.rand(tokens, 2)


def test_client_needs_only_the_standard_library():
    subprocess.run([sys.executable, "-I", "-S", ROOT / "client/python/examples/inline_client.py"], check=True)


@pytest.mark.parametrize("layout", ["contiguous", "masked", "tokens"])
def test_either_role_gives_the_bits_of_the_library(cluster, name, layout):
    first, last = cluster.sockets[0], cluster.sockets[-1]
    attention, ffn = (
        afdlink.Attention(native_group(name + "1"), 0, first),
        afdlink.Ffn(native_group(name + "2"), 0, last),
    )
    inline_ffn, inline_attention = Rank(last, spec(name + "1"), "ffn", 0), Rank(first, spec(name + "2"), "attention", 0)
    inline_attention.call("wait_ready")
    attention.wait_ready()
    for tokens in (64, 0, 3):
        arguments = routed_input(tokens)
        attention.dispatch(*arguments, stage=2, layer=9)
        inline_attention.call("dispatch", list(map(inline, arguments)), stage=2, layer=9)
        batch, theirs = ffn.receive(layout=layout, align=2), inline_ffn.call("receive", layout=layout, align=2)
        assert (theirs["kind"], theirs["layer"], theirs["requests"]) == ("routed", 9, [[0, 2, 9]])
        assert theirs["tensors"].pop("experts") == inline(batch.experts.int())
        assert {"tokens", "scales", "offsets", "counts"} <= theirs["tensors"].keys()
        for field, tensor in theirs["tensors"].items():
            assert tensor == inline(getattr(batch, field))

        y = torch.randn(batch.tokens.shape).bfloat16()
        ffn.respond(batch, y)
        inline_ffn.call("respond", [inline(y)], batch=theirs["batch"])
        assert inline_attention.call("combine", stage=2)["tensors"] == [inline(attention.combine(stage=2))]
        del batch

    for sent in ([], [torch.randn(64, 1000), torch.tensor(True), torch.arange(7, dtype=torch.int16)]):
        attention.send(sent)
        theirs = inline_ffn.call("receive", stage=0)
        assert theirs["messages"] == {0: list(map(inline, sent))}
        inline_ffn.call("respond", messages=theirs["messages"], batch=theirs["batch"])
        assert list(map(inline, attention.wait(stage=0)[0])) == theirs["messages"][0]

        inline_attention.call("send", list(map(inline, sent)), to=[0])
        batch = ffn.receive()
        ffn.respond(batch, batch.tensors)
        assert inline_attention.call("wait")["messages"] == theirs["messages"]
    for rank in (attention, ffn, inline_attention, inline_ffn):
        rank.close()


def send_raw(rank, text, payload=b""):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    rank.socket.sendall(PREFIX.pack(b"afdi", len(text), len(payload)) + text + payload)
    return rank.read_reply()


def test_malformed_requests_get_an_error_and_the_connection_still_works(cluster, name):
    rank = Rank(cluster.sockets[0], spec(name), "attention", 0)
    one = {"dtype": "int32", "shape": [1]}
    for text, payload, message in [
        (b"{", b"", "not JSON"),
        (b"\xff\xfe", b"x" * 100_000, "not JSON"),
        (b"[" * 100_000, b"", "nesting"),
        ([], b"", "op is one of"),
        ({"op": "reboot"}, b"", "op is one of"),
        ({"op": "send", "stages": 1}, b"", "no field 'stages'"),
        ({"op": "send", "stage": "1"}, b"", "stage must be an integer"),
        ({"op": "send", "stage": 2**32}, b"", "stage is 4294967296"),
        ({"op": "send", "to": [1]}, b"", "is 1"),
        ({"op": "send", "tensors": [one]}, b"12345", "have 4 bytes"),
        ({"op": "send", "tensors": [one] * 9}, b"1234" * 9, "limit is 8"),
        ({"op": "send", "tensors": [{"dtype": "int33", "shape": []}]}, b"", "dtype must be"),
        ({"op": "send", "tensors": [{"dtype": "int8", "shape": [-1]}]}, b"", "dimension is -1"),
        ({"op": "send", "tensors": [{"dtype": "int8", "shape": [2**62, 2**62]}] * 3}, b"", "payload has 0"),
        ({"op": "send", "tensors": [{"dtype": "int8", "shape": [3_000_000]}]}, bytes(3_000_000), "request_bytes"),
        ({"op": "dispatch", "tensors": [one] * 3}, b"1234" * 3, r"x must be \[tokens, 4096\]"),
        ({"op": "wait"}, b"surplus", "payload has 7"),
        ({"op": "wait"}, b"", "no open request"),
        ({"op": "receive"}, b"", "as an FFN rank"),
        ({"op": "attach", "version": 2}, b"", "speaks version 1"),
        ({"op": "attach", "version": 1}, b"", "attached already"),
    ]:
        with pytest.raises(Error, match=message) as refusal:
            send_raw(rank, text, payload)
        assert refusal.value.args[0] == "InvalidArgument"

    rank.call("send", [Tensor("dlpack:17:4:1", [3], b"ab")])
    with pytest.raises(Error, match=r"Timeout.*ffn 0"):
        rank.call("wait", timeout=0.01)
    ffn = Rank(cluster.sockets[-1], spec(name), "ffn", 0)
    batch = ffn.call("receive")
    assert batch["messages"] == {0: [("dlpack:17:4:1", [3], b"ab")]}
    assert ffn.call("pending") == {"requests": [[0, 0, 0]]}
    with pytest.raises(Error, match="no reply for attention 0"):
        ffn.call("respond", messages={}, batch=batch["batch"])
    ffn.call("fail", batch=batch["batch"], reason="no luck")
    with pytest.raises(Error, match="no such batch"):
        ffn.call("fail", batch=batch["batch"])
    with pytest.raises(Error, match=r"RemoteError.*no luck"):
        rank.call("wait")
    rank.call("cancel")
    with pytest.raises(Error, match=r"SpecMismatch.*hidden"):
        Rank(cluster.sockets[0], spec(name) | {"hidden": 8}, "ffn", 0)


@pytest.mark.parametrize(
    ("prefix", "message"), [(b"GET / HTTP/1.1\r\n", "bytes afdi"), (PREFIX.pack(b"afdi", 2**31, 0), "bytes of text")]
)
def test_broken_framing_gets_an_error_and_the_connection_ends(cluster, name, prefix, message):
    rank = Rank(cluster.sockets[0], spec(name), "attention", 0)
    rank.socket.sendall(prefix)
    with pytest.raises(Error, match=message):
        rank.read_reply()
    assert rank.socket.recv(1) == b""


def test_frontend_that_leaves_during_a_wait_is_lost(cluster, name):
    ffn = Rank(cluster.sockets[-1], spec(name), "ffn", 0)
    with afdlink.Attention(native_group(name), 0, cluster.sockets[0]) as attention:
        attention.wait_ready()
        text = b'{"op": "receive", "stage": 1}'
        ffn.socket.sendall(PREFIX.pack(b"afdi", len(text), 0) + text)
        handle = attention.send([])
        ffn.close()
        with pytest.raises(afdlink.PeerLost):
            attention.wait(handle)


def status(cluster):
    command = [EXECUTABLE, "status", "--json", "--scheduler", cluster.scheduler]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_inline_rank_outlives_its_server(name):
    with afdlink.local_cluster() as cluster:
        rank = Rank(cluster.sockets[0], spec(name), "attention", 0)
        rank.call("send", [])
        killed = status(cluster)["nodes"][0]["pid"]
        os.kill(killed, 9)
        eventually(lambda: status(cluster)["nodes"][0]["pid"] != killed)
        ffn = Rank(cluster.sockets[0], spec(name), "ffn", 0)
        ffn.call("respond", messages={0: []}, batch=ffn.call("receive")["batch"])
        assert rank.call("wait") == {"messages": {0: []}}
        rank.close()
        ffn.close()


def test_group_belongs_to_the_clients_user_and_not_the_servers(name):
    user = 65534 if os.geteuid() == 0 else os.geteuid()  # Only root can be somebody else.
    with afdlink.local_cluster() as cluster:
        os.chmod(os.path.dirname(cluster.sockets[0]), 0o711)
        os.chmod(cluster.sockets[0] + ".inline", 0o666)
        own = os.geteuid()
        os.seteuid(user)
        try:
            rank = Rank(cluster.sockets[0], spec(name), "attention", 0)
        finally:
            os.seteuid(own)
        assert [group["user"] for group in status(cluster)["groups"]] == [user]
        rank.close()
