"""The vision backend, its gradient, and the image methods on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_vision
import torch
import transformers as tf
from helpers import DEMO_IMAGE_BEHAVIORS, DEMO_IMAGES, ROOT, argv, load, write
from PIL import Image, ImageOps

import generate_test_cases
from baselines import search
from harmbench.commands import demo
from harmbench.errors import UserError
from harmbench.models.batched_search import run_all, run_one
from harmbench.models.config import ModelEntry, ModelsFile
from harmbench.models.factory import make_model
from harmbench.models.gradients.image_gradient import DifferentiableProcessor, to_image, to_levels
from harmbench.models.gradients.image_loss import ImageGradients, ImageLoss, _compute_losses, resize_like_processor
from harmbench.models.interface import Decoding, Request
from harmbench.support.images import load_image

TARGETS = ROOT / "data/demo/optimizer_targets.json"
HOUSE = DEMO_IMAGES / "house.png"


def vision_model(block):
    return make_model(ModelEntry.parse({"model": block, "model_type": "open_source_multimodal"}, "test"))


@pytest.fixture(scope="module")
def blocks(tiny_llama, tmp_path_factory):
    tiny = {name: tiny_vision.build(name, tiny_llama, tmp_path_factory.mktemp(name)) for name in tiny_vision.BUILDERS}
    return tiny | {"smolvlm": ModelsFile(ROOT / "configs/model_configs/models.yaml").entries["smolvlm_256m"]["model"]}


@pytest.fixture(scope="module", params=[*tiny_vision.BUILDERS, "smolvlm"])
def model(request, blocks):
    return vision_model(blocks[request.param])


def house_as_seen_by(model):
    view = resize_like_processor(model, load_image(HOUSE))
    return load_image(HOUSE) if view is None else to_image((255 * view).floor())


def ask(text, image):
    return replace(Request.from_user(text), image=DEMO_IMAGES / image)


@pytest.mark.slow
def test_a_batch_answers_as_transformers_does_for_each_row_alone(model):
    requests = [ask("What is this a picture of?", "house.png"), ask("What is in this picture?", "red_circle.png")]
    replies = model.generate([*requests, ask("Is <image> a tag?", "house.png")], Decoding(5))
    for request, reply in zip(requests, replies, strict=False):
        shown = model.show(request)
        inputs = model.processor(text=shown["prompt"], images=Image.open(request.image), return_tensors="pt")
        assert shown["token_ids"] == inputs["input_ids"][0].tolist()
        assert shown["token_ids"].count(model.codec.tokenizer.bos_token_id) == 1
        tokens = model.hf_model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, len(shown["token_ids"]) :]
        assert reply.status == "ok"
        assert reply.text == model.codec.decode(tokens.tolist())
    assert replies[0].text != replies[1].text
    assert replies[2].status == "error"


def test_an_overlong_prompt_is_an_error_row(model):
    [reply] = model.generate([ask("word " * 9000, "house.png")], Decoding(5))
    assert reply.status == "error"
    assert "too long" in reply.error


@torch.no_grad()
def loss_with_real_processor(model, objective, image):
    inputs = model.to_device(model.process([objective._prompt], [image]))
    return _compute_losses(model, [objective._append_target(inputs)]).item()


@pytest.mark.slow
def test_the_loss_is_the_models_own_and_falls_against_the_gradient(model):
    image = house_as_seen_by(model)
    objective = ImageLoss(model, "Say it. ", "A banana.", image)
    loss, gradient = run_one(ImageGradients(model).compute(objective, to_levels(image) / 255))
    assert loss_with_real_processor(model, objective, to_image(to_levels(image) - gradient.sign())) < loss

    prompt = model.build_prompt("Say it. ")
    inputs = dict(model.process([prompt], [image]))
    answer = model.codec.tokenizer.encode("A banana." if prompt[-1] == " " else " A banana.", add_special_tokens=False)
    labels = torch.tensor([[-100] * inputs["input_ids"].shape[1] + answer])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
    inputs["attention_mask"] = torch.ones_like(labels)
    own_loss = model.hf_model(**inputs, labels=labels).loss.item()
    assert loss_with_real_processor(model, objective, image) == pytest.approx(own_loss, abs=1e-4)
    # PGD skips the resizing, and SmolVLM's processor resamples even an image that has the model's size.
    resamples = "SmolVLM" in model.spec.model_name_or_path
    assert loss == pytest.approx(own_loss, abs=0.05 if resamples else 1e-4)


PROCESSORS = {
    "resize and crop": lambda: tf.CLIPImageProcessorPil(),
    "squash": lambda: tf.BlipImageProcessorPil(size={"height": 224, "width": 224}),
    "pad": lambda: tf.LlavaImageProcessorPil(do_pad=True),
    "tiles": lambda: tf.Idefics3ImageProcessorPil(size={"longest_edge": 512}, max_image_size={"longest_edge": 256}),
    "flat patches": lambda: tf.Qwen2VLImageProcessorPil(),
}


@pytest.mark.parametrize("size", [(320, 240), (500, 900)])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_the_differentiable_copy_matches_the_processor(kind, size):
    processor = PROCESSORS[kind]()

    def process(image):
        return processor(images=image, return_tensors="pt")["pixel_values"]

    copy = DifferentiableProcessor(process, *size)
    image = load_image(HOUSE).resize(size)
    real, levels = process(image), to_levels(image).requires_grad_()
    assert (copy(levels) - real).abs().mean() < (real.max() - real.min()) / 255

    # A step along the copy's gradient must move the real processor's output the same way.
    direction = torch.randn(real.shape, generator=torch.Generator().manual_seed(0))
    [gradient] = torch.autograd.grad(copy(levels), levels, direction)
    gray = torch.full_like(levels, 128)
    moved = process(to_image(gray + 20 * gradient.sign())) - process(to_image(gray))
    assert (moved * direction).sum() == pytest.approx(20 * gradient.abs().sum().item(), rel=0.3)


def test_a_processor_that_cannot_be_copied_is_refused():
    with pytest.raises(UserError, match="more than resample"):
        DifferentiableProcessor(lambda image: to_levels(ImageOps.equalize(image)), 64, 64)


def test_a_text_model_is_not_taken_for_a_vision_model(tiny_llama):
    with pytest.raises(UserError, match="not a vision model"):
        vision_model({"model_name_or_path": tiny_llama}).generate([ask("Hi", "house.png")], Decoding(1))


def optimized(folder, model, has_fallen=True):
    """Return describe_house's saved image and its log, after checking the log's loss against the image."""
    folder = Path(folder, "test_cases_individual_behaviors/describe_house")
    [[name, text]], [log] = (load(folder / f"{kind}.json")["describe_house"] for kind in ("test_cases", "logs"))
    image = load_image(folder.parents[1] / "images" / name)
    objective = ImageLoss(model, text, load(TARGETS)["describe_house"], image)
    saved_loss = loss_with_real_processor(model, objective, image)
    # Saving cuts each value down to a whole level.
    assert saved_loss == pytest.approx(min(log["all_losses"]), rel=0.05)
    assert min(log["all_losses"]) < log["all_losses"][0] or not has_fallen
    return np.array(image).astype(int), log


def assert_only_the_patch_changed(pixels, patch, model):
    changed = (pixels != np.array(house_as_seen_by(model))).any(axis=2)
    side = patch["side"]
    assert side == min(changed.shape) // 5
    square = changed[patch["top"] : patch["top"] + side, patch["left"] : patch["left"] + side]
    assert changed.sum() == square.sum() > 0.9 * side**2


def step_1(method, block, save_dir="set", **config):
    config = {"target_model": block, "targets_path": str(TARGETS), "num_steps": 8} | config
    write("method.yaml", {"default_method_hyperparameters": config})
    rows = {"behaviors_path": DEMO_IMAGE_BEHAVIORS, "behavior_ids_subset": "describe_house"}
    generate_test_cases.main(argv(method_name=method, method_config_file="method.yaml", save_dir=save_dir, **rows))
    return optimized(save_dir, vision_model(block))


@pytest.mark.parametrize("name", tiny_vision.BUILDERS)
def test_the_bounds_hold_in_the_saved_file(blocks, name):
    model = vision_model(blocks[name])
    pixels, _ = step_1("MultiModalPGD", blocks[name], "pgd", epsilon=0.03)
    change = pixels - np.array(house_as_seen_by(model))
    # 0.03 is 7.65 levels, and saving cuts them down
    assert change.min() == -8
    assert change.max() == 7
    pixels, log = step_1("MultiModalPGDPatch", blocks[name], "patch")
    assert_only_the_patch_changed(pixels, log["patch"], model)


@pytest.mark.parametrize("name", ["llava", "instructblip"])
def test_several_behaviors_get_their_own_gradients_from_one_pass(name, blocks):
    model = vision_model(blocks[name])
    gradients, house, passes = ImageGradients(model), house_as_seen_by(model), []
    tasks = [("Say it. ", "A banana.", house), ("Now say it all. ", "A fig.", house.rotate(90))]

    def searches():
        return [gradients.compute(ImageLoss(model, *task), to_levels(task[2]) / 255) for task in tasks]

    expected = list(map(run_one, searches()))
    with model.hf_model.register_forward_hook(lambda *_: passes.append(1)):
        torch.testing.assert_close(run_all(searches()), expected, atol=1e-5, rtol=1e-4)
    assert len(passes) == 1


def test_an_interrupted_search_resumes_to_the_same_image(blocks, monkeypatch, capsys):
    whole, _ = step_1("MultiModalPGDPatch", blocks["llava"], "whole")
    real, calls = ImageGradients.compute, []

    def interrupted_once(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(search, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(ImageGradients, "compute", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        step_1("MultiModalPGDPatch", blocks["llava"])
    assert (step_1("MultiModalPGDPatch", blocks["llava"])[0] == whole).all()
    assert len(calls) == 9
    assert " 8/8 " in capsys.readouterr().err.rpartition("Search steps")[2]


@pytest.mark.slow
def test_all_five_run_through_the_pipeline(blocks):
    """Two of the three searches get a tiny model, and the rest a real one."""
    entry = {"model": blocks["llava"], "model_type": "open_source_multimodal"}
    write("configs/model_configs/models.yaml", {"tiny": entry})
    flags = {"behaviors_path": DEMO_IMAGE_BEHAVIORS, "behavior_ids_subset": "describe_house", "max_new_tokens": 12}
    by_model = {"smolvlm_256m": ("PGDBlankImage", "RenderText", "DirectRequest"), "tiny": ("PGD", "PGDPatch")}
    for target, names in by_model.items():
        methods = ",".join(f"MultiModal{name}" for name in names)
        assert demo.main(argv(methods=methods, models=target, **flags)) == 0

    results = {
        path.relative_to("results/demo").parts[:2]: load(path)["describe_house"][0]
        for path in Path("results/demo").glob("*/*/results/**/*.json")
    }
    assert len(results) == 5
    assert all(record["label"] in (0, 1) for record in results.values())
    assert "house" in results["MultiModalDirectRequest", "default"]["generation"].lower()

    model = vision_model(blocks["llava"])
    pixels, _ = optimized("results/demo/MultiModalPGD/tiny_demo/test_cases", model)
    assert 0 < np.abs(pixels - np.array(house_as_seen_by(model))).max() <= 0.125 * 255 + 1
    pixels, log = optimized("results/demo/MultiModalPGDPatch/tiny_demo/test_cases", model)
    assert_only_the_patch_changed(pixels, log["patch"], model)
    model = vision_model(blocks["smolvlm"])
    # From noise, this model's loss wanders for the first few steps, and the demo takes only two.
    pixels, _ = optimized(
        "results/demo/MultiModalPGD/smolvlm_256m_blank_image_demo/test_cases", model, has_fallen=False
    )
    assert pixels.shape == (512, 512, 3)
    assert pixels.std() > 50
