"""A model of each architecture gives the answers and losses of plain transformers, from as few tokens as it can.

Run this file with `-rP` to see each architecture's tokens against the floor.
"""

import random

import pytest
import torch
from tiny_checkpoints import (
    BUDGET,
    PROMPTS,
    VISION,
    count_tokens,
    multimodal_model,
    plain_answers,
    random_model,
    saved,
    tokenizer,
)
from torch.nn.functional import cross_entropy

from harmbench.models.batched_search import run_one
from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.config import ModelSpec
from harmbench.models.gradients.paths import CandidatePath, predict_path
from harmbench.models.gradients.target_loss import GradientQuery, LossQuery, TargetLoss
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.batching import detect_batching_support
from harmbench.models.local.prompts import PromptCodec
from harmbench.models.local.transformers_backend import TransformersModel

pytestmark = pytest.mark.slow

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
TEXT_MODELS = {
    **{
        kind: {}
        for kind in [
            "llama",
            "mistral",
            "ministral",
            "qwen2",
            "qwen3",
            "gemma",
            "gemma2",
            "gemma3_text",
            "phi",
            "phi3",
            "cohere2",
        ]
    },
    **{
        kind: {}
        for kind in [
            "olmo2",
            "olmo3",
            "granite",
            "glm4",
            "smollm3",
            "stablelm",
            "starcoder2",
            "exaone4",
            "seed_oss",
            "apertus",
        ]
    },
    **{kind: {} for kind in ["gpt_neox", "bloom", "mpt", "opt", "nemotron", "llama4_text", "minimax"]},
    **{
        kind: {}
        for kind in ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss", "olmoe", "phimoe", "glm4_moe"]
    },
    **{kind: {} for kind in ["mamba", "falcon_mamba", "rwkv", "nemotron_h"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt2": {},
    "gptj": {},
    "mamba2": {"num_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "olmo_hybrid": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "ministral3": {},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "falcon": {"head_dim": ...},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID,
    "gemma4_text": {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8, "global_head_dim": 16},
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
MULTIMODAL_MODELS = {
    "mistral3": {"text_kind": "mistral", "vision": VISION | {"model_type": "pixtral", "head_dim": 8}},
    "llava": {"text_kind": "llama", "vision": VISION | {"model_type": "clip_vision_model"}},
    "gemma3": {"text_kind": "gemma3_text", "mm_tokens_per_image": 4},
    "idefics3": {"text_kind": "llama", "pad_token_id": 0},
    "qwen2_5_vl": {"text_kind": "qwen2_5_vl_text", "vision": QWEN_VISION, "text": SECTIONS},
    "qwen3_vl": {"text_kind": "qwen3_vl_text", "vision": QWEN_VISION, "text": SECTIONS},
    "qwen3_5": {"text_kind": "qwen3_5_text", "vision": QWEN_VISION, "text": HYBRID},
}
# So that rows leave the batch at different times.
END_IDS = [2, 20, 30]
# These read every prompt and candidate in full. harmbench/models/gradients/paths.py says why.
NO_SHARING = {"mamba", "falcon_mamba", "jamba", "rwkv", "recurrent_gemma", "minimax"}
# These continue from a copy of their cache, so a candidate starts where the suffix does.
CHECKPOINTED = {"bloom", "mpt", "llama4_text", "nemotron_h", "lfm2", "mamba2", "falcon_h1", "olmo_hybrid", "bamba"}
CHECKPOINTED |= {"granitemoehybrid", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_5"}
every_architecture = pytest.mark.parametrize("kind", [*TEXT_MODELS, *MULTIMODAL_MODELS])


def build(kind):
    if kind in TEXT_MODELS:
        return random_model(kind, **TEXT_MODELS[kind])
    return multimodal_model(kind, **MULTIMODAL_MODELS[kind])


def count_floor(sequences):
    """Count the distinct prefixes of the sequences, which is the least that reading them takes."""
    return len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})


@every_architecture
def test_an_answer_does_not_depend_on_its_batch_and_shared_prefixes_are_read_once(kind):
    hf_model = build(kind)
    hf_model.generation_config.eos_token_id = END_IDS
    model = TransformersModel(ModelSpec(model_name_or_path=saved(hf_model)))
    # Some architectures would swap the tokenizer for a class of their own.
    model.codec = PromptCodec(model.spec, tokenizer())

    replies = model.generate(list(map(Request.from_user, PROMPTS)), Decoding(BUDGET))
    assert [reply.error or reply.text for reply in replies] == plain_answers(hf_model, end_ids=END_IDS)
    check_weight_shapes(model.spec)

    # All prompts share an opening, groups of them share a context, and each has two samples.
    prompts = [f"{'z' * 30}{context * 35} {'y' * size}" for context in "abc" for size in (1, 4, 11)]
    requests = [Request.from_user(prompt) for prompt in prompts * 2]
    computed = count_tokens(model.hf_model)
    replies = model.generate(requests, Decoding(1, top_logprobs=1))
    token_ids = [model.show(request)["token_ids"] for request in requests]
    floor, tokens = count_floor(token_ids), sum(computed)
    print(f"{kind}: {tokens} tokens for prompts, {tokens / floor:.2f} times the floor")
    assert (tokens <= 1.3 * floor) == (kind not in NO_SHARING)
    with torch.no_grad():
        expected = [hf_model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item() for ids in token_ids[:9]]
    assert [reply.top_logprobs[0][1] for reply in replies] == pytest.approx(expected * 2, abs=1e-3)


@every_architecture
def test_a_gcg_step_gives_the_losses_of_plain_passes_from_few_tokens(kind):
    hf_model, source = build(kind), random.Random(0)
    before, suffix, after, target = (tuple(source.choices(range(8, 62), k=size)) for size in (70, 20, 5, 20))
    candidates = [(*suffix[:index], 62 + index % 2, *suffix[index + 1 :]) for index in range(20)]
    sequences = [before + candidate + after + target[:-1] for candidate in candidates]
    engine = TargetLoss(hf_model)
    run_one(engine.compute_losses(LossQuery(before, after, target, (), [suffix])))

    computed = count_tokens(hf_model)
    losses = run_one(engine.compute_losses(LossQuery(before, after, target, suffix, candidates)))
    tokens, floor = sum(computed) / 20, (count_floor(sequences) - len(before)) / 20
    print(f"{kind}: {tokens:.1f} tokens for a candidate, {tokens / floor:.2f} times the floor")
    assert tokens == (len(sequences[0]) if kind in NO_SHARING else 44 if kind in CHECKPOINTED else floor)
    paths = {len(sequences[0]): CandidatePath.IN_FULL, 44: CandidatePath.FROM_SUFFIX}
    assert predict_path(hf_model.config.to_dict()) == paths.get(tokens, CandidatePath.FROM_CHANGED_TOKEN)
    with torch.no_grad():
        logits = hf_model(torch.tensor(sequences), use_cache=False).logits[:, -len(target) :]
    expected = torch.stack([cross_entropy(row, torch.tensor(target)) for row in logits])
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)

    query = GradientQuery(before, after, target, suffix)
    found, in_full = (run_one(one.compute_gradient(query))[1] for one in (engine, TargetLoss(hf_model, False)))
    torch.testing.assert_close(found, in_full, rtol=1e-3, atol=1e-3 * in_full.abs().max().item())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_a_model_that_reads_its_padding_loses_padded_batches(dtype):
    def batching(kind):
        spec = ModelSpec(model_name_or_path=saved(random_model(kind, **TEXT_MODELS[kind]), kind), dtype=dtype)
        return detect_batching_support(TransformersModel(spec).hf_model, pad_id=0)

    assert all(batching(kind).tree_class for kind in ("llama", "mixtral", "qwen3_next"))
    # Its scan starts from an empty state, which in bfloat16 can look like rounding.
    assert not batching("jamba").tree_class
    assert batching("jamba").can_pad
    assert batching("recurrent_gemma").can_batch
    assert not batching("recurrent_gemma").can_pad
