"""Runs one of test_vllm.py's scenarios: a process for each rank, made of vLLM's and the plugin's own classes.

Their workers start only on a GPU. So the model is a toy, the platform and its streams are stand-ins, and the attention
runner and the FFN worker are made without their constructors.
"""

# ruff: noqa: E402

import json
import multiprocessing
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import torch
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own would turn off micro-batches and vLLM's compiler."""


vllm.platforms._current_platform = Platform()

from afd_plugin.connectors import AFDConnectorFactory, AFDExpertRoutingSpec
from afd_plugin.model_executor.models.deepseek_v2 import AFDAttentionFusedMoE
from afd_plugin.v1.worker import attention_model_runner, ffn_model_runner, ffn_worker, ubatch_wrapper
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import (
    CompilationConfig,
    CompilationMode,
    CUDAGraphMode,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import BatchDescriptor, get_forward_context, set_forward_context
from vllm.plugins import load_general_plugins
from vllm.v1.worker import ubatching
from vllm.v1.worker.ubatch_utils import UBatchSlice

SCENARIO = json.loads(sys.argv[1])
FOLDER = Path(SCENARIO["folder"])
HIDDEN, EXPERTS, LAYERS = 64, 4, 3
# Each step: the tokens of each attention rank, or a pair of micro-batches that all of them have.
STEPS = [[16, 16, 16], [5, 2, 9], (4, 7), [0, 3, 0], "capture", (8, 3), [1, 1, 1]]


def configure(role, rank):
    afd = {
        "role": role,
        "connector": "AfdlinkConnector",
        "num_attention_ranks": SCENARIO["attention"],
        "num_ffn_ranks": SCENARIO["ffn"],
        "compute_gate_on_attention": SCENARIO["gate"],
        "connector_extra_config": {
            "socket": SCENARIO["sockets"][rank % 2 if role == "attention" else 1],
            "device": SCENARIO["device"],
            "timeout": 120,
        },
    }
    compiles = SCENARIO["compile"] and role == "attention"
    return VllmConfig(
        model_config=MODEL,
        parallel_config=ParallelConfig(
            data_parallel_size=SCENARIO[role], data_parallel_rank=rank, enable_dbo=True, is_moe_model=True
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=16, max_num_batched_tokens=16, max_num_seqs=16, is_encoder_decoder=False
        ),
        compilation_config=CompilationConfig(
            mode=CompilationMode.VLLM_COMPILE if compiles else CompilationMode.NONE,
            cudagraph_mode=CUDAGraphMode.NONE,
            splitting_ops=["toy::attention"],
            compile_sizes=[],
            pass_config={"fuse_rope_kvcache_cat_mla": False},  # Only for CUDA.
        ),
        additional_config={"afd": afd},
    )


class Experts:
    """The FFN side's model. Its arithmetic is exact, so that a compiled run has the same bits."""

    def __init__(self, rank=None):
        self.rank = rank
        self.calls = 0

    def get_experts_layer_indices(self):
        return range(LAYERS)

    def get_experts_routing_spec(self, layer):
        return AFDExpertRoutingSpec(EXPERTS, torch.float32)

    def compute_ffn_output(self, x, layer):
        if self.rank is not None:  # What vLLM's all-gather between the FFN ranks asserts.
            with get_forward_context().dp_metadata.sp_local_sizes(1):
                sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
            assert (len(sizes), sizes[self.rank]) == (SCENARIO["ffn"], len(x))
        self.calls += 1
        return x.roll(layer + 1, 1)

    def compute_experts_output(self, x, layer, logits):
        return self.compute_ffn_output(x, layer) + logits[:, -1:].to(x.dtype)


@torch.library.custom_op("toy::attention", mutates_args=["out"])
def attention(x: torch.Tensor, out: torch.Tensor) -> None:
    """vLLM cuts the graph here, and compiles each piece alone."""
    out.copy_(x + 1)


def layers(x, remote):
    for layer in range(LAYERS):
        attended = torch.empty_like(x)
        attention(x, attended)
        x = x + remote(layer, attended * 2, x[:, :EXPERTS].float())
    return x


@support_torch_compile(dynamic_arg_dims={"inputs_embeds": 0})
class Model(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.remote = torch.nn.ModuleList(
            AFDAttentionFusedMoE(layer_idx=layer, is_internal_router=not SCENARIO["gate"]) for layer in range(LAYERS)
        )

    def forward(self, input_ids, positions, intermediate_tensors, inputs_embeds):
        return layers(inputs_embeds, lambda layer, x, logits: self.remote[layer](x, logits))


def locally(layer, x, logits):
    experts = Experts()
    return (
        experts.compute_experts_output(x, layer, logits) if SCENARIO["gate"] else experts.compute_ffn_output(x, layer)
    )


def record(rank, calls):
    send, wait = rank.send, rank.wait
    rank.send = lambda tensors, stage, layer: calls.append(f"send{stage}") or send(tensors, stage, layer)
    rank.wait = lambda out, stage: calls.append(f"wait{stage}") or wait(out=out, stage=stage)


def attend(config, rank):
    runner = object.__new__(attention_model_runner.AFDAttentionModelRunner)
    runner.vllm_config = config
    runner.connector = AFDConnectorFactory.create_connector(rank, 0, config)
    runner.connector.init_afd_connector()
    runner._afd_transaction_counter = 0
    model = Model(vllm_config=config)
    FixFunctionalizationPass.__call__ = lambda *_: None  # It needs vLLM's CUDA ops, and rewrites only those.
    calls = []
    record(runner.connector._link._attached()[1], calls)

    wrapper = object.__new__(ubatch_wrapper.AFDUBatchWrapper)
    wrapper.runnable, wrapper.vllm_config, wrapper.cudagraphs = model, config, {}
    wrapper.ready_barrier, wrapper.comm_stream = threading.Barrier(3), None
    wrapper.sm_control = wrapper._create_sm_control_context(config)
    torch.cuda.current_stream = ubatching.current_stream = lambda: None

    for number, step in enumerate(STEPS):
        runner._is_warmup = number == 0
        runner._afd_is_graph_capturing = step == "capture"
        runner._afd_pending_metadata = None
        slices, counts = None, [6] * 3 if step == "capture" else step
        if isinstance(step, tuple):
            first, total = step[0], sum(step)
            slices = [UBatchSlice(own, own) for own in (slice(0, first), slice(first, total))]
            counts = [total] * 3
        counts = torch.tensor(counts[: SCENARIO["attention"]], dtype=torch.int32)
        x = torch.randint(-3, 3, (max(1, counts[rank]), HIDDEN)).bfloat16()  # An idle rank runs a dummy token.
        with (
            torch.inference_mode(),
            set_forward_context(
                None,
                config,
                num_tokens=int(counts[rank]),
                num_tokens_across_dp=counts,
                batch_descriptor=BatchDescriptor(len(x)),
                ubatch_slices=slices,
            ),
        ):
            runner._install_afd_metadata_on_forward_context(get_forward_context())
            arguments = {"input_ids": None, "positions": torch.arange(len(x)), "intermediate_tensors": None}
            y = (wrapper if slices else model)(**arguments, inputs_embeds=x)
        assert torch.equal(y, layers(x, locally)), f"step {number}"
        # Each micro-batch is on its way while the other computes.
        overlapped = ["send0", "send1", *["wait0", "send0", "wait1", "send1"] * (LAYERS - 1), "wait0", "wait1"]
        assert calls == (overlapped if slices else ["send0", "wait0"] * LAYERS)
        calls.clear()
    assert compilation_counter.num_graphs_seen == SCENARIO["compile"]
    runner.connector.close()
    assert not runner.connector.is_initialized


def serve(config, rank):
    ffn_model_runner.get_world_group = lambda: SimpleNamespace(rank=rank, local_rank=0)
    config.model_config.enforce_eager = True
    worker = object.__new__(ffn_worker.AFDFFNWorker)
    worker.device, worker._ffn_thread, worker._ffn_loop_error = torch.device("cpu"), None, None
    worker.model_runner = ffn_model_runner.GPUFFNModelRunner(config, worker.device)
    worker.model_runner.model = experts = Experts(rank)
    worker.start_ffn_server_loop()
    loop = worker._ffn_thread
    assert ATTENTION_DONE.wait(300)
    worker.stop_ffn_server_loop()  # Raises what ended the loop, if anything did.
    assert not loop.is_alive()
    assert experts.calls == LAYERS * sum(2 if isinstance(step, tuple) else 1 for step in STEPS)


def work(role, rank):
    torch.manual_seed(rank)
    config = configure(role, rank)
    with set_current_vllm_config(config):
        (attend if role == "attention" else serve)(config, rank)
    (FOLDER / f"{role}{rank}.passed").touch()


def start(role):
    processes = [FORK.Process(target=work, args=(role, rank)) for rank in range(SCENARIO[role])]
    for process in processes:
        process.start()
    return processes


if __name__ == "__main__":
    torch.set_num_threads(1)
    load_general_plugins()
    shape = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "n_routed_experts": EXPERTS, "num_attention_heads": 4}
    kind = {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "num_experts_per_tok": 2}
    (FOLDER / "config.json").write_text(json.dumps(shape | kind))
    MODEL = ModelConfig(str(FOLDER), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=16)
    FORK = multiprocessing.get_context("fork")  # Importing vLLM takes longer than all the rest.
    ATTENTION_DONE = FORK.Event()
    ffns, attentions = start("ffn"), start("attention")
    for process in attentions:
        process.join()
    ATTENTION_DONE.set()
    for process in ffns:
        process.join()
    sys.exit(any(process.exitcode for process in attentions + ffns))
