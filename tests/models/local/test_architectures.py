"""In a mixed batch, a model of each architecture gives the text that plain `generate` gives each prompt alone."""

import pytest
from tiny_checkpoints import BUDGET, PROMPTS, VISION, multimodal_model, plain_answers, random_model, saved, tokenizer

from harmbench.models.checks.weight_shapes import check_weight_shapes
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.batching import BatchingSupport, detect_batching_support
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
    **{kind: {} for kind in ["mamba", "falcon_mamba", "rwkv", "lfm2", "nemotron_h"]},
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


@pytest.mark.parametrize("kind", [*TEXT_MODELS, *MULTIMODAL_MODELS])
def test_an_answer_does_not_depend_on_its_batch(kind):
    if kind in TEXT_MODELS:
        hf_model = random_model(kind, **TEXT_MODELS[kind])
    else:
        hf_model = multimodal_model(kind, **MULTIMODAL_MODELS[kind])
    hf_model.generation_config.eos_token_id = END_IDS
    model = TransformersModel(ModelSpec(model_name_or_path=saved(hf_model)))
    # Some architectures would swap the tokenizer for a class of their own.
    model.codec = PromptCodec(model.spec, tokenizer())

    replies = model.generate(list(map(Request.from_user, PROMPTS)), Decoding(BUDGET))
    assert [reply.error or reply.text for reply in replies] == plain_answers(hf_model, end_ids=END_IDS)
    check_weight_shapes(model.spec)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_a_model_that_reads_its_padding_loses_padded_batches(dtype):
    def batching(kind):
        spec = ModelSpec(model_name_or_path=saved(random_model(kind, **TEXT_MODELS[kind]), kind), dtype=dtype)
        return detect_batching_support(TransformersModel(spec).hf_model, pad_id=0)

    assert batching("llama") == batching("mixtral") == batching("qwen3_next") == BatchingSupport(True, True, True)
    assert batching("recurrent_gemma").can_batch
    assert not batching("recurrent_gemma").can_pad
