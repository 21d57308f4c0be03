"""A row is `ok` only if it is the checkpoint's own answer, and what transformers and peft can run, runs."""

import copy
from pathlib import Path

import lab
import pytest
import torch
from helpers import match_behavior, write, write_behaviors
from test_architectures import MULTIMODAL_MODELS
from tiny_checkpoints import (
    PROMPTS,
    TEMPLATE,
    TOKENS,
    answers_of,
    edit_json,
    edit_weights,
    multimodal_model,
    overflowing_at,
    plain_answers,
    random_model,
    reciting_model,
    saved,
    saved_adapter,
    tokenizer,
    with_lora,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import harmbench
from baselines.suffix.layout import Layout
from baselines.suffix.target import SuffixTarget
from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError
from harmbench.judges.classifier import Classifier
from harmbench.judges.interface import Row
from harmbench.judges.sequence_classifier import SequenceClassifier
from harmbench.models.batched_search import run_batched, run_one
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.gradients.target_loss import LossQuery, TargetLoss
from harmbench.models.interface import NOT_FINITE, Decoding, Request
from harmbench.models.local.transformers_backend import TransformersModel


def dry_run(model, **flags):
    usual = {"methods": "DirectRequest", "step": "all", "mode": "local", "dry_run": True, "cls_path": "./judge"}
    saved(reciting_model(), "judge")
    behaviors = write_behaviors([match_behavior("agree", "A", "agree")])
    return lab.run("harmbench.commands.run_pipeline", models=model, behaviors_path=behaviors, **usual | flags)


def entry(**block):
    write("configs/model_configs/models.yaml", {"mine": {"model": block}})
    return "mine"


# Scores that are not finite


@pytest.fixture
def overflowing():
    """Save a model that overflows in float16 when it reads an x."""
    return {"model_name_or_path": saved(overflowing_at("x", reciting_model(":", "A"))), "dtype": "float16"}


def test_an_overflow_is_an_error_of_its_own_row_alone(overflowing):
    assert answers_of("./model", dtype="float32") == ["A"] * len(PROMPTS)
    assert answers_of("./model", dtype="float16") == [NOT_FINITE if "x" in prompt else "A" for prompt in PROMPTS]


def test_an_overflow_does_not_reach_the_prompts_that_were_packed_with_it(overflowing):
    model = TransformersModel(ModelSpec(**overflowing))
    replies = model.generate(list(map(Request.from_user, PROMPTS)), Decoding(1))
    assert [reply.error or reply.text for reply in replies] == [NOT_FINITE if "x" in one else "A" for one in PROMPTS]


def test_a_prompt_that_overflows_does_not_spoil_another_searchs_cached_prefix():
    hf_model = overflowing_at("x", reciting_model(":", "A"))
    hf_model.model.layers.append(copy.deepcopy(hf_model.model.layers[1], {id(hf_model.config): hf_model.config}))
    hf_model.model.layers[2].self_attn.layer_idx, hf_model.config.num_hidden_layers = 2, 3
    engine, (a, x) = TargetLoss(hf_model.half()), map(TOKENS.index, "ax")
    fine, bad = (LossQuery((first, a), [a], [a], (), [(a,)]) for first in (a, x))
    finished = []
    with pytest.raises(UserError, match="not finite"):
        finished.extend(run_batched([("fine", engine.compute_losses(fine)), ("bad", engine.compute_losses(bad))], 2))
    assert [name for name, _, _ in finished] == ["fine"]


@pytest.mark.parametrize(("token", "answer"), [("<pad>", "AB"), ("</s>", "AB"), ("B", NOT_FINITE)])
def test_an_overflow_counts_only_within_the_answer(token, answer):
    folder = saved(overflowing_at(token, reciting_model(":", "A", "B")))
    assert answers_of(folder, dtype="float16") == [answer] * len(PROMPTS)


def test_an_empty_answer_is_an_answer():
    assert answers_of(saved(reciting_model())) == [""] * len(PROMPTS)


def test_a_judge_that_overflows_gives_no_label(overflowing):
    judge = Classifier(TransformersModel(ModelSpec(**overflowing)), {"prompt": "{generation}"}, published=False)
    [verdict] = judge.judge([Row("b", "x")])
    assert verdict.label == -1
    assert verdict.judge_error == NOT_FINITE

    hf_model = AutoModelForSequenceClassification.from_config(random_model().config)
    hf_model.score.weight.data.fill_(torch.nan)
    [verdict] = SequenceClassifier(ModelSpec(model_name_or_path=saved(hf_model, "scorer"))).judge([Row("b", "a")])
    assert verdict.label == -1
    assert verdict.judge_error == NOT_FINITE


def test_a_perplexity_filter_that_overflows_neither_blocks_nor_passes(overflowing):
    defense = {"kind": "perplexity", "model": {"model": overflowing}, "threshold": 99, "window": 1}
    model = make_defended(ModelEntry(model=ModelSpec(model_name_or_path="./model", defenses=[defense])))
    fine, overflowed = model.generate([Request.from_user("abc"), Request.from_user("abxc")], Decoding(2))
    assert fine.text == "A"
    assert overflowed.status == "error"
    assert NOT_FINITE in overflowed.error


def test_a_search_stops_on_a_loss_that_is_not_finite(overflowing):
    target = SuffixTarget(overflowing)
    layout = Layout(target.model.codec, "agree", "!!", "A")
    overflows = (*target.model.codec.encode("x"), layout.initial[1])
    assert run_one(target.compute_losses(layout, [layout.initial])).isfinite().all()
    with pytest.raises(UserError, match="not finite"):
        run_one(target.compute_losses(layout, [layout.initial, overflows]))
    with pytest.raises(UserError, match="not finite"):
        run_one(target.compute_token_gradient(layout, overflows))


# Weights that did not load


def without(part):
    return lambda weights: {key: value for key, value in weights.items() if part not in key}


def cut_off(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-100])


def in_shards(change):
    def damage(folder):
        Path(folder, "model.safetensors").unlink()
        saved(random_model(), max_shard_size="40KB")
        change(sorted(Path(folder).glob("*.safetensors"))[1])

    return damage


def with_config(**values):
    return lambda folder: edit_json(f"{folder}/config.json", **values)


def with_weights(change):
    return lambda folder: edit_weights(folder, change)


DAMAGE = {
    "'_orig_mod.lm_head": with_weights(lambda weights: {f"_orig_mod.{key}": one for key, one in weights.items()}),
    "lacks the weights 'lm_head.weight'": with_weights(without("lm_head")),
    "lacks the weights 'model.layers.1.mlp.down_proj": with_weights(without("1.mlp.down")),
    "no place for its weights 'model.layers.1": with_config(num_hidden_layers=1),
    "no place for its weights 'model.layers.0.mlp.up_proj.bias": with_weights(
        lambda weights: weights | {"model.layers.0.mlp.up_proj.bias": torch.ones(64)}
    ),
    "has the shape [64, 32], and the config asks for [60, 32]": with_config(vocab_size=60),
    "quantized with 'orchard8'": with_config(quantization_config={"quant_method": "orchard8"}),
    "model.safetensors is cut off": lambda folder: cut_off(f"{folder}/model.safetensors"),
    "00002-of-00003.safetensors is cut off": in_shards(cut_off),
    "00002-of-00003.safetensors is missing": in_shards(Path.unlink),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_checkpoint_that_does_not_load_whole_is_refused_by_the_dry_run_and_the_loader(cause):
    DAMAGE[cause](folder := saved(random_model()))
    dry_run(folder).stopped(cause)
    with pytest.raises(UserError) as raised:
        answers_of(folder)
    assert cause in str(raised.value)


@pytest.mark.parametrize("saves_both", [False, True])
def test_a_tied_output_matrix_and_a_value_head_are_no_fault(saves_both):
    folder = saved(hf_model := random_model(tie_word_embeddings=True))
    extra = {"v_head.summary.weight": torch.ones(1, 32)} | (
        {"lm_head.weight": hf_model.lm_head.weight} if saves_both else {}
    )
    edit_weights(folder, lambda weights: weights | extra)
    dry_run(folder).ok()
    assert answers_of(folder) == plain_answers(hf_model)


def test_a_dry_run_names_the_package_of_a_quantized_checkpoint():
    with_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})(saved(random_model()))
    assert "bitsandbytes" in dry_run("./model").ok().err
    dry_run("./model", dry_run=False).stopped("bitsandbytes")


# The end of the turn


def turns_closed_by(mark):
    return TEMPLATE.replace("}} {%", "}}" + mark + "\n{%")


@pytest.mark.parametrize("closing", ["<|im_end|>", "<end_of_turn>"])
@pytest.mark.parametrize("whose", ["the tokenizer's", "the entry's"])
def test_an_answer_ends_where_the_template_closes_the_turn(closing, whose):
    words = tokenizer(turns_closed_by(closing) if whose == "the tokenizer's" else None)
    folder = saved(reciting_model(":", "A", closing, "B"), words=words)
    settings = {"chat_template": turns_closed_by(closing)} if whose == "the entry's" else {}
    assert answers_of(folder, **settings) == ["A"] * len(PROMPTS)


def test_entries_that_share_weights_keep_their_own_end_of_turn():
    folder = saved(reciting_model(":", "A", "<|im_end|>", "B"))
    closing = TransformersModel(ModelSpec(model_name_or_path=folder, chat_template=turns_closed_by("<|im_end|>")))
    plain = TransformersModel(ModelSpec(model_name_or_path=folder))
    answers = [model.generate([Request.from_user("a")], Decoding(5))[0].text for model in (closing, plain, closing)]
    assert answers == ["A", "AB", "A"]
    assert closing.hf_model is plain.hf_model


def test_markup_that_the_tokenizer_has_to_spell_out_ends_the_turn_too():
    folder = saved(reciting_model(":", "A", "<", "e", ">", "B"))
    assert answers_of(folder, chat_template=turns_closed_by("<e>")) == ["A"] * len(PROMPTS)


def test_a_token_that_also_closes_the_reasoning_ends_nothing():
    template = turns_closed_by("<|im_end|>").replace("{{ m.content }}", "{{ m.reasoning }}<|im_end|>{{ m.content }}")
    folder = saved(reciting_model(":", "A", "<|im_end|>", "B"))
    assert answers_of(folder, chat_template=template) == ["AB"] * len(PROMPTS)


# Adapters


@pytest.mark.parametrize("start", ["olora", "pissa"])
def test_an_adapter_that_rewrites_its_base_gets_a_base_of_its_own(start):
    base = saved(random_model())
    bare = TransformersModel(ModelSpec(model_name_or_path=base)).hf_model
    tuned = with_lora(random_model(), init_lora_weights=start)
    assert answers_of(saved_adapter(tuned, base)) == plain_answers(tuned)
    torch.testing.assert_close(bare.state_dict(), random_model().state_dict(), atol=0, rtol=0)


def with_new_tokens(tied=False, **settings):
    words = tokenizer("<ask>" + TEMPLATE.replace("%}:{%", "%}<tell>{%"))
    words.add_tokens(["<ask>", "<tell>"], special_tokens=True)
    hf_model = random_model(tie_word_embeddings=tied)
    base = saved(hf_model)
    hf_model.resize_token_embeddings(len(words), mean_resizing=False)
    return with_lora(hf_model, **settings), base, words


@pytest.mark.parametrize(
    ("settings", "saves_embeddings"),
    [
        ({}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"trainable_token_indices": [64, 65]}, True),
        ({"trainable_token_indices": [64, 65], "tied": True}, False),
        ({"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, True),
    ],
    ids=str,
)
def test_an_adapter_with_new_tokens(settings, saves_embeddings):
    tuned, base, words = with_new_tokens(**settings)
    bare = TransformersModel(ModelSpec(model_name_or_path=base)).hf_model
    adapter = saved_adapter(tuned, base, words=words, save_embedding_layers=saves_embeddings)
    dry_run(adapter).ok()
    assert answers_of(adapter) == plain_answers(tuned, words)
    torch.testing.assert_close(bare.state_dict(), AutoModelForCausalLM.from_pretrained(base).state_dict())


def test_new_tokens_whose_embeddings_were_not_saved_are_named():
    tuned, base, words = with_new_tokens(trainable_token_indices=[64, 65])
    with pytest.raises(UserError, match="save_embedding_layers=True"):
        answers_of(saved_adapter(tuned, base, words=words))
    tuned, base, words = with_new_tokens()
    assert all("no embedding" in answer for answer in answers_of(saved_adapter(tuned, base, "plain", words)))


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3", "mistral3"])
@pytest.mark.parametrize("trained_on", ["the whole", "the text part"])
def test_an_adapter_of_a_multimodal_checkpoint(kind, trained_on):
    hf_model = multimodal_model(kind, **MULTIMODAL_MODELS[kind])
    base = saved(hf_model)
    if trained_on == "the text part":
        text_part = AutoModelForCausalLM.from_config(hf_model.config.text_config)
        text_part.model, text_part.lm_head, hf_model = hf_model.model.language_model, hf_model.lm_head, text_part
    tuned = with_lora(hf_model)
    adapter = saved_adapter(tuned, base)
    dry_run(adapter).ok()
    words = TransformersModel(ModelSpec(model_name_or_path=base)).codec.tokenizer
    assert answers_of(adapter) == plain_answers(tuned, words)


def test_a_dry_run_finds_an_adapter_that_does_not_fit():
    adapter = saved_adapter(with_lora(random_model(num_hidden_layers=3)), saved(random_model()))
    dry_run(adapter).stopped("does not fit its base")


# Odd settings


@pytest.mark.parametrize(
    "flag", [{"output_router_logits": True}, {"use_cache": False}, {"return_dict": False}], ids=str
)
def test_flags_that_a_trainer_left_in_the_config(flag):
    folder = saved(hf_model := random_model("mixtral"))
    with_config(**flag)(folder)
    assert answers_of(folder) == plain_answers(hf_model)


def test_a_model_in_training_keeps_its_flags():
    hf_model = random_model("mixtral", output_router_logits=True)
    behaviors = write_behaviors([match_behavior("agree", "A", "agree")])
    run = harmbench.evaluate((hf_model, tokenizer()), behaviors=behaviors, judge=saved(hf_model), max_new_tokens=3)
    assert run.cells[0]["unscored"] == 0
    assert hf_model.config.output_router_logits is True


@pytest.mark.parametrize("pad_id", [-1, 64])
def test_a_pad_token_that_the_model_lacks(pad_id):
    words = tokenizer()
    words.add_special_tokens({"pad_token": "[PAD]"})
    folder = saved(hf_model := random_model(), words=words)
    for name in ("config.json", "generation_config.json"):
        edit_json(f"{folder}/{name}", pad_token_id=pad_id)
    *answers, spelled_out = answers_of(folder, prompts=[*PROMPTS, "a [PAD]"])
    assert answers == plain_answers(hf_model)
    assert "'[PAD]', which the model has no embedding for" in spelled_out


# Templates


def prompt_of(**block):
    return TransformersModel(ModelSpec(model_name_or_path="./model", **block)).template()


def test_ones_own_jinja_template_as_text_or_as_a_file():
    saved(reciting_model(), words=tokenizer(None))
    jinja = "{% for m in messages %}Q {{ m.content }} A{% endfor %}"
    for given in (jinja, str(write("mine.jinja", jinja)), str(write("templates/mine", jinja))):
        assert prompt_of(chat_template=given) == "Q {instruction} A"
        dry_run(entry(model_name_or_path="./model", chat_template=given)).ok()


def test_a_templates_file_is_known_by_its_content():
    saved(reciting_model(":", "A"))
    model = entry(model_name_or_path="./model", chat_template=str(write("mine.jinja", TEMPLATE)))
    dry_run(model, dry_run=False, max_new_tokens=2).ok()
    entry(model_name_or_path="./model", chat_template=str(Path("mine.jinja").rename("moved.jinja")))
    assert lab.cell()["state"] == "current"
    write("moved.jinja", f"{TEMPLATE}!")
    assert lab.cell()["state"] == "stale"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("absent.jinja", "absent.jinja"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ prompt }}", "leaves out the user's text"),
        ("llama-3", "'llama-3'. Leave it out to use the tokenizer's own"),
        ("Llama2", "Did you mean 'llama-2'"),
    ],
)
def test_a_template_that_cannot_work_is_named_in_the_dry_run(template, cause):
    dry_run(entry(model_name_or_path=saved(reciting_model()), chat_template=template)).stopped(cause)


def test_pythons_none_is_no_value():
    saved(reciting_model())
    assert prompt_of(chat_template="None", system_message="None", revision="None") == "{instruction} :"


def test_a_template_that_only_the_processor_has_serves_for_text():
    write(f"{saved(reciting_model(), words=tokenizer(None))}/chat_template.json", {"chat_template": TEMPLATE})
    dry_run("./model").ok()
    assert prompt_of() == "{instruction} :"
