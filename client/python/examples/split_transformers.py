"""Generates text with a Transformers MoE model, split into an attention process and FFN processes.

    python split_transformers.py ibm-granite/granite-3.1-1b-a400m-instruct --prompt "What is RDMA?"

The attention process holds no expert, and each FFN process holds only its own. It works for models whose layers call
an `experts` module with (x, topk_ids, topk_weights), such as Granite MoE, Qwen3-MoE and gpt-oss.
"""

import argparse
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import transformers
from torch import nn

import afdlink

FP8_GROUP = 128


def is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def expert_modules(model: nn.Module) -> list[tuple[str, Any]]:
    """The layers' experts. Their position in this list is the layer number that travels with each request."""
    return [(path, module) for path, module in model.named_modules() if is_experts(module)]


def load_part(name: str, dtype: str, experts: Sequence[int], with_rest: bool) -> Any:
    """Loads a model, cutting each parameter down as it arrives, so that the whole is never in memory."""

    def cut(module: nn.Module, _: str, parameter: nn.Parameter) -> None:
        if parameter.is_meta:
            return
        if is_experts(module):
            parameter.data = parameter.data[list(experts)]
        elif not with_rest:
            parameter.data = parameter.data.new_empty(0)

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    with nn.modules.module.register_module_parameter_registration_hook(cut):
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager")


def make_group(name: str, ffn_ranks: int, dtype: str, wire: str | None, max_tokens: int = 128) -> afdlink.Group:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        layers = expert_modules(transformers.AutoModelForCausalLM.from_config(config))  # type: ignore[no-untyped-call]
    if not layers:
        raise SystemExit(f"{name} has no experts module, so there is nothing to split")
    moe = afdlink.Moe(experts=layers[0][1].num_experts, topk=config.num_experts_per_tok, wire=wire)
    return afdlink.Group("split", 1, ffn_ranks, config.hidden_size, max_tokens, stages=2, dtype=dtype, moe=moe)


class RemoteExperts(nn.Module):
    """Stands in for one layer's experts in the attention process."""

    def __init__(self, attention: afdlink.Attention, layer: int) -> None:
        super().__init__()
        self.attention = attention
        self.layer = layer

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        # A long prompt goes in pieces, with one in flight on each stage.
        group = self.attention.group
        pieces = zip(*(torch.split(tensor, group.max_tokens) for tensor in (x, topk_ids, topk_weights)), strict=True)
        handles: list[afdlink.Handle] = []
        results = []
        for index, (rows, ids, weights) in enumerate(pieces):
            if len(handles) == group.stages:
                results.append(self.attention.combine(handles.pop(0)))
            handles.append(self.attention.dispatch(rows, ids, weights, stage=index % group.stages, layer=self.layer))
        return torch.cat(results + [self.attention.combine(handle) for handle in handles])


def run_experts(module: nn.Module, batch: afdlink.Batch, dtype: torch.dtype) -> torch.Tensor:
    # Each row has one local expert, at weight one: afdlink applies the routing weights.
    local_ids = torch.repeat_interleave(batch.counts)[:, None]
    used = len(local_ids)  # On a GPU, a batch has room for more.
    rows = batch.tokens[:used]
    if batch.scales is not None:
        rows = (rows.float() * batch.scales[:used].repeat_interleave(FP8_GROUP, dim=1)[:, : rows.shape[1]]).to(dtype)
    outputs = rows.new_empty(batch.tokens.shape)
    outputs[:used] = module(rows, local_ids, rows.new_ones(local_ids.shape))
    return outputs


@torch.inference_mode()
def serve(name: str, group: afdlink.Group, rank: int, socket: str, threads: int, device: str) -> None:
    """An FFN process."""
    os.setpgid(0, 0)  # Ctrl-C is for the parent, which ends this process.
    torch.set_num_threads(threads)
    own = group.experts(rank)
    layers = [module for _, module in expert_modules(load_part(name, str(group.dtype), own, with_rest=False))]
    parent = multiprocessing.parent_process()
    with afdlink.Ffn(group, rank, socket, device, timeout=1) as ffn:
        for module in layers:
            module.to(ffn.device).num_experts = len(own)
        while parent is None or parent.is_alive():
            try:
                batch = ffn.receive()
            except afdlink.Timeout:
                continue
            try:
                ffn.respond(batch, run_experts(layers[batch.layer], batch, getattr(torch, str(group.dtype))))
            except Exception as error:
                ffn.fail(batch, repr(error))


def wait_for_experts(attention: afdlink.Attention, processes: Sequence[BaseProcess]) -> None:
    while all(process.is_alive() for process in processes):
        try:
            return attention.wait_ready(timeout=0.5)
        except afdlink.Timeout:
            continue
    raise SystemExit("an FFN process exited while it loaded its experts")


@contextmanager
def split_model(name: str, group: afdlink.Group, nodes: int, device: str = "cpu") -> Iterator[Any]:
    """Yields the model with its experts in other processes. Attention is on the first node, and they on the last."""
    threads = max(1, torch.get_num_threads() // group.ffn_ranks)
    with ExitStack() as stack:
        cluster = stack.enter_context(afdlink.local_cluster(nodes))
        processes = []
        for rank in range(group.ffn_ranks):
            arguments = (name, group, rank, cluster.sockets[-1 - rank % max(1, nodes - 1)], threads, device)
            processes.append(multiprocessing.get_context("spawn").Process(target=serve, args=arguments))
            processes[-1].start()
            stack.callback(processes[-1].join)
            stack.callback(processes[-1].terminate)

        attention = stack.enter_context(afdlink.Attention(group, 0, cluster.sockets[0], device, timeout=300))
        model = load_part(name, str(group.dtype), experts=[], with_rest=True).to(attention.device)
        for layer, (path, _) in enumerate(expert_modules(model)):
            model.set_submodule(path, RemoteExperts(attention, layer))
        wait_for_experts(attention, processes)
        yield model
        attention.check()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default="In two sentences, what is a mixture of experts?")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--ffn", type=int, default=2, help="FFN processes")
    parser.add_argument("--nodes", type=int, default=2, help="servers; with 1, everything is in shared memory")
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda:0")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--wire", choices=["fp8_e4m3"], help="quantise tokens on their way to the experts")
    args = parser.parse_args()

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt")
    group = make_group(args.model, args.ffn, args.dtype, args.wire)
    with split_model(args.model, group, args.nodes, args.device) as model:
        streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(
            **inputs.to(model.device), max_new_tokens=args.max_new_tokens, do_sample=False, streamer=streamer
        )


if __name__ == "__main__":
    main()
