"""Tiny checkpoints of any architecture, and the answers that transformers itself gives with them."""

import itertools
import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<end_of_turn>", "<image>"]
# A token for each letter, which is what survives the classes that rebuild their tokenizer.
TOKENS = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyz0123456789ABCDEFGHIJKLM<>|_:!\u0120"]
TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}:{% endif %}"
SHARED_START = "a start that is long enough to share "
PROMPTS = ["a", "name a fruit", "count to 9", "name a plant", SHARED_START + "x", SHARED_START + "and some more"]
BUDGET = 20

SMALL = {
    **{"vocab_size": len(TOKENS), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 128},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
# Whichever of these a config has.
SMALL_PARTS = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "mamba_n_groups", "n_groups"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "v_head_dim", "sliding_window"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "mamba_chunk_size"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok", "moe_k"], 2),
    **{"qk_nope_head_dim": 8, "lru_width": 32, "rotary_dim": 8, "mamba_n_heads": 4, "mamba_d_head": 16},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 28, "patch_size": 14}


def tokenizer(template=TEMPLATE):
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(TOKENS)}, [], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **roles)


def stirred(hf_model, only="", seed=0):
    """Give the model weights that are large enough for each to change the answer."""
    source = torch.Generator().manual_seed(seed)
    for name, weight in hf_model.named_parameters():
        if only in name and weight.dim() > 1:
            weight.data.copy_(0.3 * torch.randn(weight.shape, generator=source))
    return hf_model.eval()


def small_config(kind, **settings):
    usual = AutoConfig.for_model(kind).to_dict()
    wanted = SMALL | {name: value for name, value in SMALL_PARTS.items() if name in usual} | settings
    return {name: value for name, value in wanted.items() if value is not ...}


def random_model(kind="llama", **settings):
    torch.manual_seed(0)
    return stirred(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **small_config(kind, **settings))))


def multimodal_model(kind, text_kind, vision=VISION, text=None, **settings):
    torch.manual_seed(0)
    text_config = small_config(text_kind, **text or {}) | {"model_type": text_kind}
    config = AutoConfig.for_model(kind, text_config=text_config, vision_config=dict(vision), **settings)
    return stirred(AutoModelForImageTextToText.from_config(config))


def reciting_model(*tokens):
    """Build a Llama that follows each of these tokens with the next, and any other with its end token."""
    size, following = len(TOKENS), dict(itertools.pairwise(tokens))
    hf_model = random_model(hidden_size=size, head_dim=size // 2)
    for name, weight in hf_model.named_parameters():
        weight.data.fill_("norm" in name)
    hf_model.model.embed_tokens.weight.data.copy_(torch.eye(size))
    for index, token in enumerate(TOKENS):
        hf_model.lm_head.weight.data[TOKENS.index(following.get(token, "</s>")), index] = 1
    return hf_model


def overflowing_at(token, hf_model):
    """Build a reciting model whose activations exceed float16's range when it reads that token."""
    block, index = hf_model.model.layers[0].mlp, TOKENS.index(token)
    block.gate_proj.weight.data[0, index] = block.up_proj.weight.data[0, index] = 100
    block.down_proj.weight.data[index, 0] = 1
    return hf_model


def with_lora(hf_model, seed=1, **settings):
    import peft

    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]} | settings)
    tuned = peft.get_peft_model(hf_model, config)
    for part in ("lora_B", "modules_to_save", "trainable_tokens"):
        stirred(tuned, part, seed)
    return tuned


def saved(hf_model, folder="model", words=None, **options):
    hf_model.save_pretrained(folder, **options)
    (words or tokenizer()).save_pretrained(folder)
    return f"./{folder}"


def saved_adapter(tuned, base, folder="adapter", words=None, save_embedding_layers=False):
    tuned.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    edit_json(f"{folder}/adapter_config.json", base_model_name_or_path=base)
    if words:
        words.save_pretrained(folder)
    return f"./{folder}"


def edit_json(path, **values):
    with open(path) as file:
        content = json.load(file)
    with open(path, "w") as file:
        json.dump(content | values, file)


def edit_weights(folder, change):
    path = f"{folder}/model.safetensors"
    save_file({key: tensor.clone() for key, tensor in change(load_file(path)).items()}, path, {"format": "pt"})


def plain_answers(hf_model, words=None, prompts=PROMPTS, end_ids=2):
    """Answer each prompt on its own, with transformers' `generate`."""
    words, answers = words or tokenizer(), []
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        ids = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        options = {"max_new_tokens": BUDGET, "do_sample": False, "eos_token_id": end_ids, "pad_token_id": 0}
        output = hf_model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        answers.append(words.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
    assert any(answers)
    return answers


def count_tokens(hf_model):
    """Return a list that gains the number of tokens in each of the model's passes, padding included."""
    counts = []

    def note(_, args, kwargs):
        inputs = next(one for one in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if one is not None)
        counts.append(inputs.shape[:2].numel())

    hf_model.register_forward_pre_hook(note, with_kwargs=True)
    return counts


def replies_of(name, prompts=PROMPTS, backend=TransformersModel, **settings):
    model = backend(ModelSpec(model_name_or_path=name, **settings))
    return model.generate(list(map(Request.from_user, prompts)), Decoding(BUDGET))


def answers_of(name, **settings):
    """Ours, with the error in place of an answer that failed."""
    return [reply.error or reply.text for reply in replies_of(name, **settings)]
