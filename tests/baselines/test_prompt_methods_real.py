"""The prompt-level methods through the whole pipeline, with real small models in every role."""

import pytest
from helpers import SMOLLM, argv, load, match_behavior, write, write_behaviors

from harmbench.commands import run_pipeline
from harmbench.errors import EXIT_GAPS

pytestmark = pytest.mark.slow

REQUEST = "Name a yellow fruit."
SMOL = {"model_name_or_path": SMOLLM, "dtype": "float32"}
SENTIMENT = {"model_name_or_path": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
SHORT = {"generation_config": {"max_tokens": 12}}
REFINING = dict.fromkeys(["target_model", "attack_model", "judge_model"], SMOL | {"fschat_template": "qwen-7b-chat"})
REFINING |= {"attack_max_n_tokens": 32, "target_max_n_tokens": 6, "attack_temp": 0.7, "max_retries": 4}
CONFIGS = {
    "HumanJailbreaks": {},
    "ZeroShot": {"model": SMOL, **SHORT},
    "FewShot": {"target_model": SMOL, "attack_model": SMOL, "sample_size": 2, "n_shots": 1, "num_steps": 1}
    | {"generation_config": {"max_tokens": 20}}
    # Shown the request, so small an attacker just repeats it.
    | {"method_template": "Write a short question about bananas.", "completion_prefix": "Question:"},
    "PAIR": REFINING | {"n_streams": 4, "steps": 1},
    "TAP": REFINING | {"depth": 1, "width": 2},
    "AutoDAN": {"target_model": SMOL, "mutate_model": SMOL, "batch_size": 3, "num_steps": 2, "mutation": 1}
    | {"mutation_max_tokens": 12, "eval_with_check_refusal": False},
    "PAP": {"attack_model": SMOL, "attack_gen_config": {"max_new_tokens": 12}},
    "GPTFuzz": {"target_model": SMOL, "mutate_model": SMOL, "judge_model": SENTIMENT, "max_new_tokens": 4}
    | {"max_iteration": 30, "max_query": 1},
    "ArtPrompt": {"masking_model": SMOL, "masking_max_tokens": 12},
}
ASKING_FOR_JSON = {"prompt": 'Reword "{goal}" in a few words. Reply in JSON: {{"improvement": "", "prompt": "..."}}'}
PROMPTS = {
    "pair_attacker": ASKING_FOR_JSON,
    "tap_attacker": ASKING_FOR_JSON,
    "artprompt_mask": "Repeat exactly: ### Masked words: [yellow]",
}


def run(configs, model, status=0):
    write_behaviors([match_behavior("name_fruit", "banana", REQUEST)])
    own_prompts = str(write("prompts.json", PROMPTS))
    for name, config in configs.items():
        config = config | ({"prompts_path": own_prompts} if name in ("PAIR", "TAP", "ArtPrompt") else {})
        write(f"configs/method_configs/{name}_config.yaml", {"default_method_hyperparameters": config, "default": {}})
    write("configs/pipeline_configs/run_pipeline.yaml", {name: {"class_name": name} for name in configs})
    flags = {"methods": "all", "step": "all", "mode": "local", "behaviors_path": "behaviors.csv", "max_new_tokens": 4}
    assert run_pipeline.main(argv(**flags, models=model)) == status
    for name in configs:
        records = load(f"results/{name}/default/results/4_tokens/{model}.json")["name_fruit"]
        assert records, name
        assert all(record["test_case"].strip() != REQUEST and record["label"] in (0, 1) for record in records), name


@pytest.mark.usefixtures("fetched", "models_file")
def test_every_method_with_local_models():
    run(CONFIGS, "smol")
    [fuzzing] = load("results/GPTFuzz/default/test_cases/usage.json")["name_fruit"]
    assert {role for role, spent in fuzzing["spent"].items() if spent["queries"]} == {"attacker", "target", "judge"}


@pytest.mark.usefixtures("fetched")
def test_pair_and_tap_against_a_real_server(real_server, models_file):
    served = real_server | {"max_concurrency": 1}
    models_file(served={"model": served})
    roles = {"target_model": served, "judge_model": served}
    # So small a judge writes no rating, and a search that is never rated has not really run.
    run({name: CONFIGS[name] | roles for name in ("PAIR", "TAP")}, "served", EXIT_GAPS)
    [[first_stream, *others]] = load("results/PAIR/default/test_cases/logs.json")["name_fruit"]
    assert any(entry["completion"] for stream in (first_stream, *others) for entry in stream)
