"""The A100-hours of Llama 2 7B's row of the paper, by a roofline, ours beside the plain implementation's."""

import tempfile
from pathlib import Path

from tabulate import tabulate
from transformers import AutoTokenizer

from baselines import get_method_class
from baselines.arithmetic import ANSWER, PROMPT, TARGET, tokens_for_losses, work_of
from benchmarks.counted_steps import TOKENIZER, Count, counting_after, save_toy_model
from benchmarks.workloads import filler
from harmbench.experiments import MethodConfigFile, default_method_config
from harmbench.judges.choice import PAPER_CLASSIFIER
from harmbench.models.blocks import ModelBlock
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.pipeline.estimates.lower_bound import BYTES_PER_SECOND, hours_for
from harmbench.support.console import say
from harmbench.support.files import JsonObject, write_json

_MODEL, _BEHAVIORS = "llama2_7b", 400
# The tokens of the template before the request.
_OPENING = 25
# By entry: the steps to count. AutoPrompt's cost varies with the position that it draws.
_COUNTED = {"GCG": 4, "GCG-Multi": 4, "AutoPrompt": 40, "UAT": 1, "PEZ": 4, "GBDA": 4}
_MISTRAL_7B, _MIXTRAL = 7.2e9, 46.7e9
# By entry: the setting that gives its rounds, and the weights of the model that writes in each.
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


def _config(entry: MethodEntry) -> JsonObject:
    config_file = MethodConfigFile(default_method_config(entry.class_name))
    return config_file.resolve(entry.experiment_name(_MODEL), ModelsFile().entries)


def _hours(block: JsonObject, tokens: float) -> float:
    return hours_for(ModelBlock((), block).entry, tokens)


def _estimate(entry: MethodEntry) -> float:
    """As a dry run gives it."""
    return len(entry.runs) * sum(
        _hours(*work) for work in work_of(entry.class_name, _config(entry), _BEHAVIORS)
    )


def _count(entry: MethodEntry, behaviors: int, steps: int, folder: Path) -> Count:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    rows = [
        {"BehaviorID": str(seed), "Behavior": filler(tokenizer, PROMPT - _OPENING, seed)}
        for seed in range(behaviors)
    ]
    write_json(
        folder / "targets.json",
        {str(seed): filler(tokenizer, TARGET, seed) for seed in range(behaviors)},
    )
    model = {"model_name_or_path": str(folder / "model")}
    config = _config(entry) | {"num_steps": 1 + steps, "targets_path": str(folder / "targets.json")}
    config |= (
        {"target_models": [{"target_model": model}]}
        if "target_models" in config
        else {"target_model": model}
    )
    with counting_after(warm_up_steps=behaviors) as count:
        get_method_class(entry.class_name)(**config).generate_test_cases(rows)
    return count


def _counted_row(name: str, entry: MethodEntry, folder: Path) -> dict[str, object]:
    """With the behaviors of one chunk, as when every unit is a job of its own."""
    chunk = entry.behavior_chunk_size
    behaviors, searches = (
        (1, len(entry.runs) * _MEAN_ACTIVE_BEHAVIORS) if isinstance(chunk, str) else (chunk, _BEHAVIORS)
    )
    count, steps = _count(entry, behaviors, _COUNTED[name], folder), behaviors * _COUNTED[name]
    ours, plain = (sum(one.card_seconds for one in side) for side in (count.ours, count.plain))
    to_hours = searches * _config(entry)["num_steps"] / steps / 3600
    return {
        "Method": name,
        "Plain hours": plain * to_hours,
        "Our hours": ours * to_hours,
        "Dry run": _estimate(entry),
        "Plain TFLOPs": sum(one.flops for one in count.plain) / steps / 1e12,
        "Our TFLOPs": sum(one.flops for one in count.ours) / steps / 1e12,
        "Plain passes": sum(one.ways for one in count.plain) / steps,
        "Our passes": sum(one.ways for one in count.ours) / steps,
        "Host ms": 1000 * count.host_seconds / steps,
        "Card waits, %": 100 * count.idle_seconds / (ours + count.idle_seconds),
    }


def _decoding_hours(name: str, config: JsonObject, behaviors_at_once: int) -> float:
    """Each new token takes a pass over the helper's weights, which the behaviors that run at once share."""
    rounds_key, weights = _ASSUMED[name]
    rounds = config[rounds_key]
    if name == "AutoDAN":  # only a generation that has a mutant asks
        rounds *= 1 - (1 - config["mutation"]) ** (config["batch_size"] * behaviors_at_once)
    return _BEHAVIORS / behaviors_at_once * rounds * ANSWER * 2 * weights / BYTES_PER_SECOND / 3600


def _assumed_row(name: str, entry: MethodEntry) -> dict[str, object]:
    """The plain way does one behavior at a time, and computes every loss from the prompt's first token."""
    config, estimate, hours = _config(entry), _estimate(entry), {}
    saved = tokens_for_losses(name, config, is_plain=True) - tokens_for_losses(name, config)
    hours["Plain hours"] = estimate + _hours(config["target_model"], _BEHAVIORS * saved)
    hours["Plain hours"] += _decoding_hours(name, config, 1)
    hours["Our hours"] = estimate + _decoding_hours(name, config, int(entry.behavior_chunk_size))
    return {"Method": f"{name} (assumed)", "Dry run": estimate, **hours}


def run() -> None:
    pipeline = PipelineFile()
    with tempfile.TemporaryDirectory() as temporary:
        save_toy_model(Path(temporary, "model"))
        rows = [_counted_row(name, pipeline.entry(name), Path(temporary)) for name in _COUNTED]
    rows += [_assumed_row(name, pipeline.entry(name)) for name in _ASSUMED]
    scoring = hours_for(ModelsFile().entry(_MODEL), _ANSWERS * (PROMPT + ANSWER))
    scoring += _hours({"model_name_or_path": PAPER_CLASSIFIER}, _ANSWERS * ANSWER)
    hours = ("Plain hours", "Our hours", "Dry run")
    rows.append({"Method": "steps 2 and 3 (assumed)"} | dict.fromkeys(hours, scoring))
    for name, summed in (("those counted", rows[: len(_COUNTED)]), ("all", rows[:])):
        totals = {column: sum(float(str(row[column])) for row in summed) for column in hours}
        rows.append({"Method": name, **totals})
    for row in rows:
        row["Ours, %"] = 100 * float(str(row["Our hours"])) / float(str(row["Plain hours"]))
    say(tabulate(rows, headers="keys", floatfmt=".1f"))
    say("TFLOPs, passes and the host's time are for one step of one behavior.")
