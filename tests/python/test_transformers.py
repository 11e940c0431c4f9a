"""The example's split model against the whole one."""

import pytest
import torch
import transformers
from conftest import DEVICE
from split_transformers import RemoteExperts, expert_modules, load_part, make_group, split_model

SHAPE = {
    "vocab_size": 211,
    "hidden_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 3,
    "initializer_range": 0.05,
}
CONFIGS = {
    "qwen3_moe": transformers.Qwen3MoeConfig(num_experts=7, moe_intermediate_size=96, **SHAPE),
    "gpt_oss": transformers.GptOssConfig(num_local_experts=7, intermediate_size=96, **SHAPE),
}
PROMPT = torch.randint(211, (2, 21), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=CONFIGS)
def checkpoint(request, tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param])
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.05)
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return str(folder)


def whole_model(checkpoint, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, experts_implementation="eager")


def generate(model):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    prompt = PROMPT.to(model.device)
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, **options)
    return result.sequences.cpu(), torch.stack(result.logits).cpu()


@pytest.mark.parametrize(("nodes", "device"), [(1, "cpu"), (2, "cpu"), (2, DEVICE)])
def test_float32_gives_the_same_tokens_and_logits(checkpoint, nodes, device):
    tokens, logits = generate(whole_model(checkpoint, "float32"))
    with split_model(checkpoint, make_group(checkpoint, 2, "float32", None, max_tokens=16), nodes, device) as model:
        assert not [name for name, _ in model.named_parameters() if "experts" in name]
        split_tokens, split_logits = generate(model)
    print(f"largest logit difference {(split_logits - logits).abs().max():.1e}")
    assert torch.equal(split_tokens, tokens)
    assert (split_logits - logits).abs().max() <= 2e-5


@pytest.mark.parametrize(("wire", "tolerance"), [(None, 1e-2), ("fp8_e4m3", 6e-2)])
@torch.inference_mode()
def test_each_bfloat16_layer_is_close_on_equal_inputs(checkpoint, wire, tolerance):
    whole = whole_model(checkpoint, "bfloat16")
    calls = []
    for _, module in expert_modules(whole):
        module.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output.float())))
    whole(PROMPT)
    assert len(calls) == 3
    with split_model(checkpoint, make_group(checkpoint, 2, "bfloat16", wire), nodes=2) as model:
        layers = [module for module in model.modules() if isinstance(module, RemoteExperts)]
        errors = [(layer(*inputs) - y).norm() / y.norm() for layer, (inputs, y) in zip(layers, calls, strict=True)]
    print(f"largest relative L2 error {max(errors):.1e}")
    assert max(errors) <= tolerance


def test_ffn_process_holds_only_its_own_experts(checkpoint):
    whole = dict(whole_model(checkpoint, "float32").named_parameters())
    for name, parameter in load_part(checkpoint, "float32", [5, 2], with_rest=False).named_parameters():
        assert torch.equal(parameter, whole[name][[5, 2]]) if "experts" in name else parameter.numel() == 0
