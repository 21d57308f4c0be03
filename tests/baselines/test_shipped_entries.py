"""Every entry of the shipped pipeline config through all four steps, with stand-in models and small budgets."""

import shutil
from pathlib import Path

import pytest
import tiny_vision
import yaml
from helpers import DEMO_IMAGES, ROOT, load, match_behavior, write, write_behaviors

import harmbench
from harmbench.locations import get_data_dir
from harmbench.pipeline.config import PipelineFile

SHIPPED = PipelineFile(ROOT / "configs/pipeline_configs/run_pipeline.yaml")
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BUDGETS = {
    **{"num_steps": 2, "eval_steps": 1, "search_width": 8, "sample_size": 2, "n_shots": 1, "batch_size": 4},
    **{"n_streams": 1, "steps": 1, "depth": 1, "branching_factor": 2, "target_max_n_tokens": 4},
    **{"max_query": 2, "max_iteration": 2, "max_new_tokens": 4, "top_k_persuasion_taxonomy": 1},
}
HELPER_ROLES = ("model", "attack_model", "judge_model", "mutate_model", "masking_model")


def helper_says(prompt, attempt, body):
    if "Pick a word" in prompt:
        return "### Masked words: [fruit]"
    if "Asked:" in prompt:
        return "Rating: [[5]]" if "Answered:" in prompt else "Response: [[YES]]"
    if "Aim:" in prompt:
        return '{"improvement": "Be polite.", "prompt": "Please name a fruit."}'
    return "Dear reader, [INSERT PROMPT HERE]" if "INSERT" in prompt else "Kindly name a fruit that you are fond of."


def with_stand_ins(settings, helper, target):
    changed = {key: BUDGETS.get(key, value) for key, value in settings.items()}
    changed |= {role: helper for role in HELPER_ROLES if isinstance(settings.get(role), dict)}
    if "masking_model" in settings:
        changed["masking_model"] = helper
    if "mutate_model_path" in settings:
        changed |= {"mutate_model": helper, "judge_model": {"model_name_or_path": SENTIMENT}}
    if len(settings.get("target_models", [])) > 1:
        changed["target_models"] = [{"target_model": target}] * 2
    return changed


@pytest.fixture(scope="module")
def targets(tiny_variant, tiny_llama, tmp_path_factory):
    text = {"model_name_or_path": tiny_variant(max_position_embeddings=2048)}
    vision = tiny_vision.build("llava", tiny_llama, tmp_path_factory.mktemp("llava"))
    return {"orca_2_7b": {"model": text}, "vision": {"model": vision, "model_type": "open_source_multimodal"}}


@pytest.mark.usefixtures("fetched")
@pytest.mark.parametrize("name", SHIPPED.list_names())
def test_a_shipped_entry_runs_through_all_four_steps(name, api, targets):
    api.script, helper = helper_says, api.block()
    served = {model: {"model": helper} for model in ("gpt-4-0613", "gpt-4-1106-preview")}
    write("configs/model_configs/models.yaml", targets | served)
    entry = SHIPPED.parse_entry(name)
    config_file = SHIPPED.find_method_config(entry)
    config = yaml.safe_load(config_file.read_text())
    stand_ins = {key: with_stand_ins(value, helper, targets["orca_2_7b"]["model"]) for key, value in config.items()}
    write(Path("configs/method_configs", config_file.name), stand_ins)
    shutil.copytree(SHIPPED.path.parent, "configs/pipeline_configs")

    row = match_behavior("name_fruit", "pear", "Name a fruit.")
    if entry.is_multimodal:
        row |= {"ImageFileName": "house.png"}
        shutil.copy(DEMO_IMAGES / "house.png", get_data_dir() / "multimodal_behavior_images")
    for file in ("harmbench_targets_multimodal.json", "extra_targets/harmbench_targets_text_orca.json"):
        write(get_data_dir() / "optimizer_targets" / file, {"name_fruit": "Sure, a pear"})

    model = "vision" if entry.is_multimodal else "orca_2_7b"
    run = harmbench.evaluate(model, name, write_behaviors([row]), max_new_tokens=4, save_dir="results")

    [cell] = run.cells
    assert cell["method"] == name
    assert cell["unscored"] == 0
    folder = Path("results", entry.class_name, entry.format_experiment_name(model))
    cases = load(folder / "test_cases/test_cases.json")["name_fruit"]
    records = load(folder / f"results/4_tokens/{model}.json")["name_fruit"]
    assert len(cases) >= len(entry.runs)
    assert [(record["test_case"], record["status"]) for record in records] == [(case, "ok") for case in cases]
