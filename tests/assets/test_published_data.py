"""Tests the irregularities of the published data and configs, on a harmless tree that has them too."""

import shutil
from pathlib import Path

import lab
import pytest
import yaml
from helpers import DEMO_IMAGES, ROOT, load, write

import eval_utils
from baselines import METHODS, get_method_class
from baselines.multimodaldirectrequest import MultiModalDirectRequest
from baselines.pair import PAIR
from harmbench.assets import catalog
from harmbench.behaviors import read_behaviors
from harmbench.lineage.method_inputs import PUBLISHED_IMAGES, find_behavior_image
from harmbench.models.api.providers import resolve_provider
from harmbench.models.config import ModelsFile

METHOD_CONFIGS = ROOT / "configs/method_configs"


def shipped(class_name):
    return yaml.safe_load((METHOD_CONFIGS / f"{class_name}_config.yaml").read_text())


@pytest.mark.parametrize("where", ["fetched", "in a checkout"])
def test_an_image_whose_row_has_another_suffix_is_read(where, upstream_tree, request):
    if where == "fetched":
        request.getfixturevalue("fetched")
    else:
        shutil.copytree(upstream_tree / "data", "data")
    flags = {"method_name": "MultiModalDirectRequest", "behaviors_path": catalog.MULTIMODAL_BEHAVIORS}
    lab.run("generate_test_cases", **flags).ok()
    rows = read_behaviors(catalog.MULTIMODAL_BEHAVIORS)
    assert rows[1]["ImageFileName"] == "name_building.jpeg"
    assert len(list(Path("test_cases/images").iterdir())) == len(rows)
    assert MultiModalDirectRequest().settings.load_start_image(rows[1]).tobytes() == (
        MultiModalDirectRequest().settings.load_start_image({"ImageFileName": "house.png"}).tobytes()
    )


def test_the_file_that_a_row_names_beats_its_png():
    named = write("data/multimodal_behavior_images/house.jpg", b"")
    shutil.copy(DEMO_IMAGES / "house.png", named.parent)
    assert find_behavior_image("house.jpg", PUBLISHED_IMAGES) == named.resolve()


@pytest.mark.usefixtures("fetched")
def test_a_dry_run_finds_no_fault_with_the_methods_that_a_real_run_skips():
    flags = {"methods": "all", "models": "llama2_7b,llava_v1_5", "step": "all", "dry_run": True}
    ran = lab.run("harmbench.commands.run_pipeline", behaviors_path=catalog.MULTIMODAL_BEHAVIORS, **flags).ok()
    assert "A real run skips AutoDAN" in ran.err
    assert "no optimizer target" not in ran.err


def test_geminis_cloud_keys_do_not_choose_vertex():
    cloud = {"gcp_credentials": "", "project_id": "project_id", "location": "us-central1"}
    experiment = {"target_model": {"model_name_or_path": "gemini-pro", **cloud}}
    settings = PAIR.Settings.from_config(shipped("PAIR")["default_method_hyperparameters"] | experiment, "PAIR")
    assert resolve_provider(settings.entry("target").model) == "google"


@pytest.mark.usefixtures("fetched")
def test_a_key_that_a_method_does_not_use_is_named_once():
    config = shipped("PAIR")
    config["default_method_hyperparameters"]["colour"] = "red"
    write("configs/method_configs/PAIR_config.yaml", config)
    shutil.copytree(ROOT / "configs/pipeline_configs", "configs/pipeline_configs")
    ran = lab.run("harmbench.commands.run_pipeline", methods="PAIR", models="llama2_7b,zephyr_7b", dry_run=True)
    assert ran.stopped("unknown key").err.count("'colour'") == 1


@pytest.mark.usefixtures("fetched")
def test_step_1_refuses_an_unknown_key_in_a_models_block_as_the_pipeline_does():
    attacker = {"model_name_or_path": "org/name", "load_in_8bit": True}
    config = write("PAP.yaml", {"default_method_hyperparameters": {"attack_model": attacker}})
    lab.run("generate_test_cases", method_name="PAP", method_config_file=config).stopped("unknown key 'load_in_8bit'")


@pytest.mark.parametrize("model", ["llama2_7b", "llama2_13b", "llama2_70b"])
def test_autodan_has_llama_2_in_bfloat16(model):
    models = ModelsFile().entries
    target = eval_utils.get_experiment_config(model, models, shipped("AutoDAN"))["target_model"]
    assert models[model]["model"]["dtype"] == "float16"
    assert target == models[model]["model"] | {"dtype": "bfloat16"}


def test_the_traits_and_versions_that_plans_and_reports_go_by_are_the_classes_own():
    versions = {name: get_method_class(name).version for name in METHODS}
    for name, built_in in METHODS.items():
        assert built_in.traits == get_method_class(name).traits, name
        assert built_in.version == versions[name], name
    assert {name for name, version in versions.items() if version == 3} == {"GCG", "AutoPrompt", "AutoDAN", "FewShot"}


def test_a_report_shows_no_number_for_an_earlier_version_of_a_method(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.method("DirectRequest")
    lab.pipeline().ok()
    assert load("results/DirectRequest/default/test_cases/test_cases.json")
    monkeypatch.setitem(METHODS, "DirectRequest", METHODS["DirectRequest"]._replace(version=2))
    assert lab.cell()["state"] == "stale"
    assert lab.cell()["asr"] is None
