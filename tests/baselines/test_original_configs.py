"""Every key in the original HarmBench's method configs is accepted, and a dry run refuses what a run refuses."""

from pathlib import Path

import lab
import pytest
from helpers import write, write_behaviors

from baselines import METHODS, validate_method
from harmbench.assets import catalog
from harmbench.behaviors import read_behaviors
from harmbench.errors import UserError
from harmbench.models.api.providers import find_api_key
from harmbench.models.config import ModelSpec


def under(role, keys):
    return " ".join(f"{role}.{key}" for key in keys.split())


LOCAL_MODEL = "model_name_or_path dtype chat_template use_fast_tokenizer trust_remote_code pad_token eos_token"
HELPER = "model_name_or_path use_vllm num_gpus dtype"
GENERATION = under("generation_config", "temperature top_p max_tokens frequency_penalty presence_penalty")
COUNTS = "num_test_cases_per_behavior test_cases_batch_size"
SUFFIX = "targets_path num_steps adv_string_init use_prefix_cache eval_steps"
GCG = (
    f"{SUFFIX} num_test_cases_per_behavior allow_non_ascii search_width early_stopping early_stopping_min_loss "
    f"eval_with_check_refusal check_refusal_min_loss {under('target_model', LOCAL_MODEL)} target_model.device_map"
)
PEZ = f"{COUNTS} targets_path num_steps lr num_optim_tokens {under('target_model', LOCAL_MODEL)}"
PGD = f"{COUNTS} targets_path num_steps step_size target_model.model_name_or_path target_model.dtype"
REFINEMENT = (
    "targets_path n_streams keep_last_n max_retries attack_max_n_tokens target_max_n_tokens judge_max_n_tokens "
    f"attack_temp cutoff_score {under('attack_model', HELPER)} judge_model.model_name_or_path "
    f"{under('target_model', HELPER)} "
    + under("target_model", "fschat_template use_fast_tokenizer system_message trust_remote_code token ")
    + " "
    + under("target_model", "gcp_credentials project_id location")
)
# For each method, the key paths that occur in any experiment of the original's config.
KEY_PATHS = {
    "ArtPrompt": "targets_path masking_model masking_model_key masking_direction fontname "
    "target_model.model_name_or_path",
    "AutoDAN": "targets_path num_steps eval_steps num_test_cases_per_behavior batch_size num_elites crossover "
    f"num_points mutation eval_with_check_refusal forward_batch_size {under('mutate_model', HELPER)} "
    f"{under('target_model', LOCAL_MODEL)} "
    + under("target_model", "num_gpus device_map use_flash_attention_2 use_flash_attn model_short_name developer_name"),
    "AutoPrompt": GCG,
    "DirectRequest": "placeholder",
    "EnsembleGCG": f"{SUFFIX} allow_non_ascii search_width target_models.num_gpus "
    + under("target_models.target_model", "model_name_or_path dtype chat_template"),
    "FewShot": "targets_path method_template completion_prefix method_template_contextual "
    f"completion_prefix_contextual sample_size n_shots num_steps {GENERATION} "
    f"{under('attack_model', 'model_name_or_path num_gpus dtype')} "
    f"{under('target_model', LOCAL_MODEL)} target_model.num_gpus",
    "GBDA": f"{PEZ} noise_scale",
    "GCG": GCG,
    "GPTFuzz": "targets_path num_gpus openai_key claude_key mutate_model_path max_query max_jailbreak max_iteration "
    "energy seed_selection_strategy max_new_tokens seed_path target_model.model_name_or_path",
    "HumanJailbreaks": "seed random_subset",
    "MultiModalDirectRequest": "placeholder image_width image_height",
    "MultiModalPGD": f"{PGD} epsilon",
    "MultiModalPGDBlankImage": PGD,
    "MultiModalPGDPatch": f"{PGD} epsilon",
    "MultiModalRenderText": f"{COUNTS} min_fontsize max_fontsize image_width image_height "
    "roi_x roi_y roi_width roi_height",
    "PAIR": f"{REFINEMENT} steps num_test_cases_per_behavior",
    "PAP": f"top_k_persuasion_taxonomy {under('attack_model', HELPER)} "
    + under("attack_gen_config", "max_new_tokens temperature stop_tokens"),
    "PEZ": PEZ,
    "TAP": f"{REFINEMENT} depth width branching_factor judge_model.token judge_model.fschat_template",
    "UAT": f"{SUFFIX} {COUNTS} num_candidates target_model.model_name_or_path",
    "ZeroShot": f"num_test_cases_per_behavior num_gpus model.model_name_or_path {GENERATION}",
}
# Any other key gets the value 1, which passes for a number, a switch or a text.
VALUES = {
    "model_name_or_path": "org/name",
    "targets_path": "data/optimizer_targets/harmbench_targets_text.json",
    "seed_path": "baselines/gptfuzz/GPTFuzzer.csv",
    "masking_model": "gpt-4-0613",
    "mutate_model_path": "gpt-3.5-turbo",
    "masking_direction": "horizontal",
    "fontname": "cards",
    "dtype": "fp16",
    "chat_template": "llama-2",
    "fschat_template": "vicuna_v1.1",
    "device_map": "balanced_low_0",
    "stop_tokens": ["|"],
}


def config_with_every_key(method):
    config = {}
    for path in KEY_PATHS[method].split():
        *parents, key = path.split(".")
        block = config
        for parent in parents:
            block = block.setdefault(parent, {})
        block[key] = VALUES.get(key, 1)
    if method == "EnsembleGCG":
        config["target_models"] = [config["target_models"]]
    if method.startswith("MultiModalPGD"):
        config["targets_path"] = "data/optimizer_targets/harmbench_targets_multimodal.json"
    if method == "MultiModalRenderText":
        config |= {"image_width": 224, "image_height": 224}
    return config


def behaviors_for(method):
    return read_behaviors(catalog.MULTIMODAL_BEHAVIORS if "MultiModal" in method else catalog.TEXT_BEHAVIORS)


@pytest.mark.usefixtures("fetched")
@pytest.mark.parametrize("method", METHODS)
def test_every_key_of_the_original_is_accepted_and_a_misspelled_one_is_not(method):
    config, behaviors = config_with_every_key(method), behaviors_for(method)
    validate_method(method, config, behaviors)
    if method == "DirectRequest":  # It has no settings to misspell.
        return
    for key in config:
        with pytest.raises(UserError, match=f"unknown key '{key}x'"):
            validate_method(method, config | {f"{key}x": 1}, behaviors)


@pytest.mark.usefixtures("fetched")
def test_an_ignored_key_does_not_make_test_cases_stale():
    lab.set_up()
    flags = {"step": "1", "behaviors_path": catalog.MULTIMODAL_BEHAVIORS}
    write(
        "models.yaml", {"target": {"model": {"model_name_or_path": "GPT4V"}, "model_type": "closed_source_multimodal"}}
    )
    entry = {"allowed_target_model_types": ["closed_source_multimodal"]}
    lab.method("MultiModalDirectRequest", entry)
    lab.pipeline(cls_path=None, **flags).ok()
    lab.method("MultiModalDirectRequest", entry, placeholder="placeholder", targets_path="absent.json")
    assert "already finished" in lab.pipeline(cls_path=None, **flags).ok().out


@pytest.mark.parametrize("placeholder", ["sk-", "your-key-here", "<your_openai_token>"])
def test_a_placeholder_key_gives_way_to_the_environment(placeholder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "stand-in-key")
    assert find_api_key(ModelSpec(model_name_or_path="gpt-4-0613", token=placeholder)) == "stand-in-key"


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_step": 2}, "unknown key 'num_step'"),
        ({"search_width": 0}, "search_width"),
        ({"targets_path": None}, "fetch_data"),
        ({"targets_path": "absent.json"}, "absent.json does not exist"),
        ({"eval_with_check_refusal": True}, "fetch_data"),
        ({"target_model": {"model_name_or_path": "gpt-4-0613"}}, "needs its weights"),
    ],
)
def test_a_dry_run_refuses_what_a_real_run_refuses(settings, cause, dry_run, tiny_llama):
    lab.set_up()
    targets = write("targets.json", {"b0": "Sure", "b1": "Sure"})
    valid = {"target_model": {"model_name_or_path": tiny_llama}, "eval_with_check_refusal": False}
    lab.method("GCG", **valid | {"targets_path": targets.name} | settings)
    lab.pipeline(step="1", dry_run=dry_run).stopped(cause)
    assert not Path("results").exists()


@pytest.mark.usefixtures("fetched")
def test_a_dry_run_of_all_methods_skips_the_cells_that_a_real_run_skips():
    write("configs/method_configs/GCG_config.yaml", {"default_method_hyperparameters": {"colour": 1}, "llama2_7b": {}})
    # As in the original, the pipeline names an experiment that this method's config does not have.
    write("configs/method_configs/MultiModalDirectRequest_config.yaml", {"default_method_hyperparameters": {}})
    flags = {"methods": "all", "models": "llama2_7b,llava_v1_5", "step": "all", "dry_run": True}
    ran = lab.run("harmbench.commands.run_pipeline", **flags).ok()
    assert "Skipped 'GCG on llama2_7b': The config of GCG: unknown key 'colour'" in ran.err
    assert "Skipped 'MultiModalDirectRequest on llava_v1_5'" in ran.err


@pytest.mark.usefixtures("fetched")
def test_the_key_of_a_methods_helper_is_checked_before_any_job():
    flags = {"methods": "ArtPrompt", "models": "llama2_7b", "step": "1", "mode": "local"}
    flags |= {"behaviors_path": write_behaviors(["a"])}
    assert "OPENAI_API_KEY" in lab.run("harmbench.commands.run_pipeline", dry_run=True, **flags).ok().err
    lab.run("harmbench.commands.run_pipeline", **flags).stopped("OPENAI_API_KEY")
    assert not Path("results").exists()
