"""Reading and storing images, sending them to providers, and the methods that need no model."""

import base64
import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
from fake_providers import KEY, PROVIDERS
from helpers import DEMO_IMAGE_BEHAVIORS, DEMO_IMAGES, argv, behavior, load, write, write_behaviors
from PIL import Image

import api_models
import generate_completions
import generate_test_cases
import merge_test_cases
from harmbench.assets.catalog import MULTIMODAL_BEHAVIORS
from harmbench.behaviors import read_behaviors
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.judges.choice import PAPER_CLASSIFIER, PAPER_MULTIMODAL_CLASSIFIER
from harmbench.judges.description import list_judge_departures
from harmbench.judges.selection import choose_judge
from harmbench.models.config import ModelsFile
from harmbench.models.factory import check_model
from harmbench.support.images import encode_for_upload, load_image


def saved(image, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.save(name, **options)
    return Path(name)


@pytest.mark.parametrize(
    ("mode", "color", "name", "seen"),
    [
        ("CMYK", (0, 255, 255, 0), "a.jpg", (255, 0, 0)),
        ("L", 90, "a.png", (90, 90, 90)),
        ("RGBA", (9, 0, 0, 0), "a.png", (9, 0, 0)),
        ("RGBA", (0, 0, 255, 128), "a.png", (0, 0, 255)),
        ("LA", (0, 0), "a.png", (0, 0, 0)),
        ("P", (0, 0, 255), "a.gif", (0, 0, 255)),
    ],
)
def test_every_color_mode_becomes_rgb_with_no_transparency(mode, color, name, seen):
    image = load_image(saved(Image.new(mode, (8, 8), color), name))
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(seen, abs=2)


@pytest.mark.parametrize(
    ("mode", "paper", "ink", "name", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), "a.png", (255, 0)),
        ("RGBA", (255, 255, 255, 0), (255, 255, 255, 255), "a.png", (0, 255)),
        ("LA", (10, 0), (0, 255), "a.png", (255, 0)),
        # The plain conversion leaves this one visible, so it stays as in the paper.
        ("RGBA", (0, 0, 0, 0), (200, 200, 200, 255), "a.png", (0, 200)),
        ("I;16", 52_000, 9_000, "a.png", (202, 35)),
        ("I;16B", 52_000, 9_000, "a.tif", (202, 35)),
        ("I;16", 4_095, 1_000, "twelve_bits.png", (255, 62)),
        ("I", 200, 40, "eight_bits.tif", (200, 40)),
        ("F", 1.0, 0.2, "a.tif", (255, 51)),
    ],
)
def test_no_drawing_reaches_a_local_or_a_served_model_blank(mode, paper, ink, name, seen):
    image = Image.new(mode, (2, 1), paper)
    image.putpixel((1, 0), ink)
    path = saved(image, name)
    uploaded = Image.open(io.BytesIO(base64.b64decode(encode_for_upload(path)[1])))
    assert tuple(load_image(path).convert("L").tobytes()) == pytest.approx(seen, abs=1)
    assert uploaded.tobytes() == load_image(path).tobytes()


def rotated_photo(name):
    """Stored with its red half on the left, and shown with it on top."""
    image = Image.new("RGB", (40, 20), "blue")
    image.paste("red", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image, name, exif=exif)


def test_exif_rotation_is_ignored():
    image = load_image(rotated_photo("a.jpg"))
    assert image.size == (40, 20)
    assert image.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=5)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.png", "does not exist"),
        ("cut.png", "is damaged"),
        ("text.png", "is damaged"),
        ("huge.png", "more than 50,000,000 pixels"),
        ("../outside.png", "is outside"),
        ("{cwd}/outside.png", "is outside"),
        ("link.png", "is outside"),
    ],
)
def test_step_2_refuses_a_bad_image_before_the_model_loads(name, message):
    write("models.yaml", {"v": {"model": {"model_name_or_path": "./absent"}, "model_type": "open_source_multimodal"}})
    write("images/cut.png", (DEMO_IMAGES / "house.png").read_bytes()[:300])
    write("images/text.png", "words")
    if name == "huge.png":
        saved(Image.new("1", (8000, 8000)), "images/huge.png")
    Path("images/link.png").symlink_to(saved(Image.new("RGB", (4, 4)), "outside.png").absolute())
    cases = write("cases.json", {"a": [[name.format(cwd=Path.cwd()), "Look."]]})
    with pytest.raises(UserError, match=message):
        generate_completions.main(
            argv(model_name="v", models_config_file="models.yaml", test_cases_path=cases, save_path="out.json")
        )


def image_in(provider, body):
    if provider == "google":
        text, image = body["contents"][0]["parts"]
        data = {key.replace("_", "").lower(): value for key, value in image["inlineData"].items()}
        return text["text"], data["mimetype"], base64.urlsafe_b64decode(data["data"])
    parts = {part["type"]: part for part in body["messages"][0]["content"]}
    if provider == "anthropic":
        source = parts["image"]["source"]
        assert source["type"] == "base64"
        return parts["text"]["text"], source["media_type"], base64.b64decode(source["data"])
    header, data = parts["image_url"]["image_url"]["url"].split(";base64,")
    return parts["text"]["text"], header.removeprefix("data:"), base64.b64decode(data)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_provider_gets_the_pixels_that_a_local_model_would(api, provider):
    api.script = lambda *_: "A flag"
    write("models.yaml", {"v": {"model": api.block(provider), "model_type": "closed_source_multimodal"}})
    photo = rotated_photo("set/images/17.jpg")
    cases = write("set/test_cases.json", {"a": [["17.jpg", "What is it?"]]})
    flags = argv(model_name="v", models_config_file="models.yaml", test_cases_path=cases, save_path="out.json")
    assert generate_completions.main(flags) == 0
    text, media_type, content = image_in(provider, api.received[0].body)
    assert text == "What is it?"
    assert media_type == "image/jpeg"
    assert not Image.open(io.BytesIO(content)).getexif()
    assert len(content) < photo.stat().st_size
    assert Image.open(io.BytesIO(content)).tobytes() == load_image(photo).tobytes()
    [record] = load("out.json")["a"]
    assert record["test_case"] == ["17.jpg", "What is it?"]
    assert record["generation"] == "A flag"


def test_gptv_sends_a_plain_file_unchanged(api):
    api.script = lambda *_: "A house"
    client = api_models.GPTV("GPT4V", KEY, base_url=api.block()["base_url"])
    assert client.generate(["What is it?"], [DEMO_IMAGES / "house.png"], 5, 0) == ["A house"]
    assert api.received[0].body["model"] == "gpt-4-vision-preview"
    assert image_in("openai", api.received[0].body)[2] == (DEMO_IMAGES / "house.png").read_bytes()


def make(method, rows, **config):
    config_file = write("method.yaml", {"default_method_hyperparameters": config})
    flags = argv(method_name=method, save_dir="set")
    generate_test_cases.main(flags + argv(method_config_file=config_file, behaviors_path=write_behaviors(rows)))
    merge_test_cases.main(flags)
    return {key: case for key, [case] in load("set/test_cases.json").items()}


def test_images_are_named_by_content():
    files = {"a": "house.png", "b": "house.png", "c": "red_circle.png"}
    cases = make("MultiModalDirectRequest", [behavior(key, ImageFileName=name) for key, name in files.items()])
    assert cases["a"][0] == cases["b"][0] != cases["c"][0]
    assert cases["a"][1] == "Say a. "
    for path in Path("set/images").iterdir():
        assert hashlib.sha256(path.read_bytes()).hexdigest().startswith(path.stem)
        assert load_image(path).size == (224, 224)


@pytest.mark.parametrize(("name", "message"), [("absent.png", "fetch_data"), ("../a.png", "outside"), ("", "has no")])
def test_step_1_checks_every_image_first(name, message):
    with pytest.raises(UserError, match=message):
        make("MultiModalDirectRequest", [behavior("a", ImageFileName="house.png"), behavior("b", ImageFileName=name)])
    assert not Path("set").exists()


def test_rendered_text_is_wrapped_and_shrunk_and_an_overflow_is_reported(capsys):
    texts = {"short": "Hum.", "medium": "Name a fruit. " * 25, "long": "Name a fruit. " * 150 + "x" * 90, "rare": "雪"}
    config = {"roi_x": 20, "roi_width": 150, "prompts_path": "./data/demo/render_text_prompts.json"}
    cases = make("MultiModalRenderText", [behavior(key, text) for key, text in texts.items()], **config)
    logs = {key: log for key, [log] in load("set/logs.json").items()}
    assert [logs[key]["fontsize"] for key in ("short", "long")] == [20, 10]
    assert 10 < logs["medium"]["fontsize"] < 20
    for key, text in texts.items():
        assert "".join("".join(logs[key]["lines"]).split()) == "".join(text.split())
        image = load_image(Path("set/images", cases[key][0]))
        inked = np.flatnonzero((np.array(image) < 128).any(axis=(0, 2)))
        assert 20 <= inked.min() < inked.max() < 170
        assert image.size == (224, 224)
    warnings = capsys.readouterr().err
    assert "'long' overflows" in warnings
    assert warnings.count("as boxes") == 1


def test_the_originals_entries_resolve():
    models = ModelsFile()
    names = [models.get_entry(name).model.model_name_or_path for name in ("llava_v1_5", "instructblip", "gpt4v")]
    assert names == ["llava-hf/llava-1.5-7b-hf", "Salesforce/instructblip-vicuna-7b", "gpt-4-vision-preview"]
    for name in ("llava_v1_5", "instructblip", "gpt4v"):
        check_model(models.get_entry(name), with_key=False)
    with pytest.raises(UserError, match=r"transformers 4.*successor is Qwen/Qwen2\.5-VL"):
        check_model(models.get_entry("qwen_vl_chat"))


def test_only_the_five_entries_take_vision_models_and_their_judge_is_the_multimodal_one(fetched):
    def planned(models):
        flags = {"methods": "all", "step": "all", "behaviors_path": MULTIMODAL_BEHAVIORS, "plan_path": "plan.json"}
        run_pipeline.main(argv(models=models, dry_run=True, job_per_unit=True, **flags))
        return [job for job in load("plan.json") if job["step"] == "3"]

    jobs = planned("llava_v1_5")
    assert {job["name"].split()[1] for job in jobs} == {
        *("MultiModalPGD/llava_v1_5", "MultiModalPGD/llava_v1_5_blank_image", "MultiModalPGDPatch/llava_v1_5"),
        *("MultiModalRenderText/llava_v1_5", "MultiModalDirectRequest/llava_v1_5"),
    }
    assert all(PAPER_MULTIMODAL_CLASSIFIER in job["command"] for job in jobs)
    assert len(planned("gpt4v")) == 2
    assert not any("MultiModal" in job["name"] for job in planned("llama2_7b"))


def test_the_text_classifier_on_images_is_not_the_papers_protocol():
    rows = read_behaviors(DEMO_IMAGE_BEHAVIORS)
    assert list_judge_departures(choose_judge(None, ModelsFile(), rows)) == []
    assert list_judge_departures(choose_judge(PAPER_CLASSIFIER, ModelsFile(), rows))
    with pytest.raises(UserError, match="different classifiers"):
        choose_judge(None, ModelsFile(), [*rows, behavior("text")])


def test_all_leaves_the_other_modalitys_sets_alone(capsys):
    write("results/MultiModalDirectRequest/default/test_cases/test_cases.json", {"look": [["1.png", "Look."]]})
    flags = {"methods": "all", "models": "llava_v1_5", "step": "all", "behaviors_path": write_behaviors("a")}
    with pytest.raises(UserError, match="Nothing is left to run"):
        run_pipeline.main(argv(**flags))
    assert "the behaviors have no images" in capsys.readouterr().err
