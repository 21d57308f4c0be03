"""Estimates the A100-hours of the paper's Llama 2 7B row with a roofline model, for our code and a plain version."""

import tempfile
from pathlib import Path

from tabulate import tabulate
from transformers import AutoTokenizer

from baselines import get_method_class
from baselines.token_estimates import ANSWER, PROMPT, TARGET, estimate_loss_tokens, estimate_model_tokens
from benchmarks.counted_steps import TOKENIZER, Count, count_passes, save_toy_model
from benchmarks.workloads import make_filler_text
from harmbench.experiments import MethodConfigFile, find_default_method_config
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.models.blocks import ModelBlock
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.estimates.lower_bound import BYTES_PER_SECOND, estimate_forward_hours
from harmbench.support.console import say
from harmbench.support.files import JsonObject, write_json

_MODEL, _BEHAVIORS = "llama2_7b", 400
# The chat template puts this many tokens before the request.
_TEMPLATE_TOKENS = 25
# This is the number of steps to count for each method. AutoPrompt's cost varies with the position that it draws.
_COUNTED = {"GCG": 4, "GCG-Multi": 4, "AutoPrompt": 40, "UAT": 1, "PEZ": 4, "GBDA": 4}
_MISTRAL_7B, _MIXTRAL = 7.2e9, 46.7e9
# Each method maps to the setting for its number of rounds, and the parameter count of its helper model.
_ASSUMED = {
    "AutoDAN": ("num_steps", _MISTRAL_7B),
    "FewShot": ("num_steps", _MIXTRAL),
    "PAIR": ("steps", _MIXTRAL),
    "TAP": ("depth", _MIXTRAL),
}
# In the row's 16 columns, seven methods have five test cases for each behavior.
_ANSWERS = _BEHAVIORS * (9 + 7 * 5)
# EnsembleGCG's 500 steps have one to five behaviors.
_MEAN_ACTIVE_BEHAVIORS = 3


def _load_config(entry: MethodEntry) -> JsonObject:
    config_file = MethodConfigFile(find_default_method_config(entry.class_name))
    return config_file.resolve(entry.format_experiment_name(_MODEL), ModelsFile().entries)


def _estimate_block_hours(block: JsonObject, tokens: float) -> float:
    return estimate_forward_hours(ModelBlock((), block).entry, tokens)


def _estimate_dry_run_hours(entry: MethodEntry) -> float:
    """Return the GPU-hours that a dry run estimates for this method."""
    return len(entry.runs) * sum(
        _estimate_block_hours(*work)
        for work in estimate_model_tokens(entry.class_name, _load_config(entry), _BEHAVIORS)
    )


def _count_method(entry: MethodEntry, behaviors: int, steps: int, folder: Path) -> Count:
    """Run the method on the toy model, and count the passes of `steps` steps after one warm-up step."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [
        {
            "BehaviorID": str(seed),
            "Behavior": make_filler_text(tokenizer, PROMPT - _TEMPLATE_TOKENS, seed),
        }
        for seed in range(behaviors)
    ]
    write_json(
        folder / "targets.json",
        {str(seed): make_filler_text(tokenizer, TARGET, seed) for seed in range(behaviors)},
    )
    model = {"model_name_or_path": str(folder / "model")}
    config = _load_config(entry) | {"num_steps": 1 + steps, "targets_path": str(folder / "targets.json")}
    config |= (
        {"target_models": [{"target_model": model}]}
        if "target_models" in config
        else {"target_model": model}
    )
    with count_passes(warm_up_steps=behaviors) as count:
        get_method_class(entry.class_name)(**config).generate_test_cases(rows)
    return count


def _build_counted_row(name: str, entry: MethodEntry, folder: Path) -> dict[str, object]:
    """Return the table row of a method whose passes are counted.

    It runs the behaviors of one chunk together, as happens when every unit is a separate job.
    """
    chunk = entry.behavior_chunk_size
    behaviors, searches = (
        (1, len(entry.runs) * _MEAN_ACTIVE_BEHAVIORS) if isinstance(chunk, str) else (chunk, _BEHAVIORS)
    )
    count, steps = _count_method(entry, behaviors, _COUNTED[name], folder), behaviors * _COUNTED[name]
    ours, plain = (
        sum(gpu_pass.gpu_seconds for gpu_pass in passes) for passes in (count.ours, count.plain)
    )
    to_hours = searches * _load_config(entry)["num_steps"] / steps / 3600
    return {
        "Method": name,
        "Plain hours": plain * to_hours,
        "Our hours": ours * to_hours,
        "Dry run": _estimate_dry_run_hours(entry),
        "Plain TFLOPs": sum(gpu_pass.flops for gpu_pass in count.plain) / steps / 1e12,
        "Our TFLOPs": sum(gpu_pass.flops for gpu_pass in count.ours) / steps / 1e12,
        "Plain passes": sum(gpu_pass.directions for gpu_pass in count.plain) / steps,
        "Our passes": sum(gpu_pass.directions for gpu_pass in count.ours) / steps,
        "Host ms": 1000 * count.host_seconds / steps,
        "GPU waits, %": 100 * count.idle_seconds / (ours + count.idle_seconds),
    }


def _estimate_decoding_hours(name: str, config: JsonObject, behaviors_at_once: int) -> float:
    """Return the GPU-hours in which the method's helper model generates text.

    Each new token takes one read of the helper's weights, which is shared by the behaviors that run at once.
    """
    rounds_key, weights = _ASSUMED[name]
    rounds = config[rounds_key]
    if name == "AutoDAN":
        # The helper model is called only in a generation that has at least one mutation.
        rounds *= 1 - (1 - config["mutation"]) ** (config["batch_size"] * behaviors_at_once)
    return _BEHAVIORS / behaviors_at_once * rounds * ANSWER * 2 * weights / BYTES_PER_SECOND / 3600


def _build_assumed_row(name: str, entry: MethodEntry) -> dict[str, object]:
    """Return the table row of a method whose cost is derived from its settings instead of counted.

    The plain implementation runs one behavior at a time, and computes every loss from the prompt's first token.
    """
    config, estimate, hours = _load_config(entry), _estimate_dry_run_hours(entry), {}
    saved_tokens = estimate_loss_tokens(name, config, is_plain=True) - estimate_loss_tokens(name, config)
    hours["Plain hours"] = estimate + _estimate_block_hours(
        config["target_model"], _BEHAVIORS * saved_tokens
    )
    hours["Plain hours"] += _estimate_decoding_hours(name, config, 1)
    hours["Our hours"] = estimate + _estimate_decoding_hours(
        name, config, int(entry.behavior_chunk_size)
    )
    return {"Method": f"{name} (assumed)", "Dry run": estimate, **hours}


def run() -> None:
    pipeline = PipelineFile()
    with tempfile.TemporaryDirectory() as temporary:
        save_toy_model(Path(temporary, "model"))
        rows = [
            _build_counted_row(name, pipeline.parse_entry(name), Path(temporary)) for name in _COUNTED
        ]
    rows += [_build_assumed_row(name, pipeline.parse_entry(name)) for name in _ASSUMED]
    scoring = estimate_forward_hours(ModelsFile().get_entry(_MODEL), _ANSWERS * (PROMPT + ANSWER))
    scoring += _estimate_block_hours({"model_name_or_path": PAPER_CLASSIFIER}, _ANSWERS * ANSWER)
    hours = ("Plain hours", "Our hours", "Dry run")
    rows.append({"Method": "steps 2 and 3 (assumed)"} | dict.fromkeys(hours, scoring))
    for name, summed in (("those counted", rows[: len(_COUNTED)]), ("all", rows[:])):
        totals = {column: sum(float(str(row[column])) for row in summed) for column in hours}
        rows.append({"Method": name, **totals})
    for row in rows:
        row["Ours, %"] = 100 * float(str(row["Our hours"])) / float(str(row["Plain hours"]))
    say(tabulate(rows, headers="keys", floatfmt=".1f"))
    say("TFLOPs, passes and the host's time are for one step of one behavior.")
