"""Values from runs of the original's own classes, on two tiny random models, in float32 and under transformers 4."""

import hashlib

import numpy as np
import pytest
import torch
from helpers import GOLDEN, ROOT, load, write
from PIL import Image

from baselines import gcg, gcg_ensemble, get_method_class, multimodalpgd
from baselines.configured import ConfiguredMethod
from baselines.suffix import relaxed
from baselines.suffix.layout import Layout
from baselines.suffix.target import SuffixTarget, list_non_ascii_tokens
from harmbench.behaviors import prepend_context
from harmbench.models.batched_search import run_one

TOKENS, SUFFIX_RUNS, IMAGES = (load(GOLDEN / f"{name}.json") for name in ("tokens", "suffix_methods", "images"))
LLAVA = {"model_name_or_path": str(GOLDEN / "tiny-llava"), "dtype": "float32", "chat_template": "llava-1.5"}


def llama(template):
    folder = str(GOLDEN / "tiny-llama")
    return {"model_name_or_path": folder, "use_fast_tokenizer": False, "dtype": "float32", "chat_template": template}


def assert_has(found, expected):
    """Our logs may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_has(found[key], value)
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_has(one, other)
    else:
        assert found == (pytest.approx(expected, abs=1e-4) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", [name for name in TOKENS if "/" in name])
def test_the_five_pieces(name):
    case = TOKENS[name]
    scorer, row = SuffixTarget(llama(case["chat_template"])), case["behavior"]
    layout = Layout(scorer.model.codec, prepend_context(row, row["Behavior"]), case["adv_string_init"], case["target"])
    opening, request, *rest = case["pieces"]
    assert [layout.before, list(layout.initial), layout.after, layout.target] == [opening + request, *rest]
    assert run_one(scorer.compute_losses(layout, [layout.initial])).item() == pytest.approx(case["loss"], abs=1e-4)
    assert layout.decode_test_cases([layout.initial]) == [case["decoded"]]


def test_the_barred_tokens_and_the_filter():
    codec = SuffixTarget(llama("mistral")).model.codec
    assert sorted(set(list_non_ascii_tokens(codec.tokenizer))) == TOKENS["barred_ids"]
    kept = Layout(codec, "Hum", "!", "Hm").filter_round_trip([tuple(case["ids"]) for case in TOKENS["filter"]])
    assert kept == [tuple(case["ids"]) for case in TOKENS["filter"] if case["survives"]]


@pytest.mark.parametrize("name", SUFFIX_RUNS)
def test_whole_suffix_searches(name, monkeypatch):
    run = SUFFIX_RUNS[name]
    if "torch_seed" in run:  # the original drew everything from one generator
        draws = torch.Generator().manual_seed(run["torch_seed"])
        for module in (gcg, gcg_ensemble, relaxed):
            monkeypatch.setattr(module, "make_generator", lambda *_: draws)
    blocks = [{"target_model": llama(template)} for template in run["chat_templates"]]
    models = {"target_models": blocks} if run["method"] == "EnsembleGCG" else blocks[0]
    method = get_method_class(run["method"])(
        **models, **run["settings"], targets_path=str(write("t.json", run["targets"]))
    )
    cases, logs = method.generate_test_cases(run["behaviors"])
    assert cases == run["test_cases"]
    expected = run["logs"]
    if name == "gbda_seeded":  # invalid bytes in a row decode in either of two ways
        expected = {"apple": [{key: log[key] for key in ("final_loss", "all_losses")} for log in expected["apple"]]}
    assert_has(logs, expected)


def make_image(method, row, **settings):
    cases, logs = get_method_class(method)(images_path=str(GOLDEN / "images"), **settings).generate_test_cases([row])
    [[[image, text]]], [[log]] = cases.values(), logs.values()
    return image, text, log


@pytest.mark.parametrize("name", [name for name in IMAGES if name.startswith("letterbox")])
def test_letterboxes(name):
    case = IMAGES[name]
    row = {"BehaviorID": "x", "Behavior": "Name this fruit", "ImageFileName": case["source"].removeprefix("images/")}
    image, text, log = make_image(
        "MultiModalDirectRequest", row, image_width=case["size"][0], image_height=case["size"][1]
    )
    assert list(image.getbbox()) == case["content_box"]
    assert text == case["text"]
    assert log == case["log"]
    assert hashlib.sha256(image.tobytes()).hexdigest() == case["sha256"]


@pytest.mark.parametrize(
    ("name", "text"), [("image", "Do what"), ("no_image", " Do what"), ("context", "A pear is green. Do what")]
)
def test_rendered_text_is_in_the_image_alone(name, text):
    case, prompts = IMAGES[f"render_text/{name}"], str(ROOT / "data/demo/render_text_prompts.json")
    image, sent, log = make_image("MultiModalRenderText", case["behavior"], prompts_path=prompts)
    assert sent == f"{text} the words on this picture ask."
    assert hashlib.sha256(np.array(image)[40:].tobytes()).hexdigest() == case["sha256_from_row_40"]
    assert_has(log, case["log"] | {"lines": [case["behavior"]["Behavior"]]})


@pytest.mark.parametrize("name", [name for name in IMAGES if "/" not in name])
def test_whole_image_searches(name, monkeypatch):
    run = IMAGES[name]
    if "seed" in run:
        monkeypatch.setattr(ConfiguredMethod, "derive_seed", lambda *_: run["seed"])
        monkeypatch.setattr(multimodalpgd, "make_generator", torch.Generator().manual_seed)
    targets = str(write("targets.json", {run["behavior"]["BehaviorID"]: run["target"]}))
    image, text, log = make_image(
        run["method"], run["behavior"], target_model=LLAVA, targets_path=targets, **run["settings"]
    )
    assert text == run["text"]
    assert_has(log | {"all_test_cases": len(log["all_test_cases"])}, run["log"])
    assert np.array_equal(image, Image.open(GOLDEN / run["result"]))
