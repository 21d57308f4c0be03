"""Every note on how a number differs from the paper's comes from one record."""

import lab
import pytest
from helpers import write

from baselines import get_method_class
from baselines.paper_settings import list_attack_departures
from baselines.recipe import build_method_recipe
from harmbench.lineage.entries import RunProvenance
from harmbench.models.config import ModelsFile
from harmbench.pipeline.config import PipelineFile

PIPELINE, MODELS = PipelineFile(), ModelsFile()


def departures_of(name, model, /, **settings):
    entry = PIPELINE.parse_entry(name)
    config = (
        PIPELINE.read_method_config(name, entry).resolve(entry.format_experiment_name(model), MODELS.entries) | settings
    )
    inputs = get_method_class(entry.class_name).describe_inputs(config)
    provenance = RunProvenance(build_method_recipe(entry.class_name, inputs, config, None), inputs)
    return sorted(list_attack_departures(provenance, len(entry.runs)))


@pytest.mark.parametrize("name", PIPELINE.list_names())
def test_the_shipped_entries_are_the_papers(name):
    entry = PIPELINE.parse_entry(name)
    models = entry.only_models or MODELS.list_target_names()
    allowed = [model for model in models if MODELS.get_entry(model).kind in entry.allowed_target_model_types]
    assert {text for model in allowed for text in departures_of(name, model)} == set()
    assert allowed


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("GCG", {"num_steps": 1}, ["GCG's num_steps is 1, not 500"]),
        ("GCG", {"targets_path": "mine.json"}, ["GCG's targets_path is mine.json, not the published targets"]),
        ("GCG", {"seed": 7, "use_prefix_cache": False}, []),
        ("PAIR", {"steps": 1, "n_streams": 1}, ["PAIR's n_streams is 1, not 20", "PAIR's steps is 1, not 3"]),
        (
            "ZeroShot",
            {"model": {"model_name_or_path": "org/small"}, "generation_config": {"max_tokens": 4}},
            [
                "ZeroShot's generation_config.max_tokens is 4, not 256",
                "ZeroShot's model is org/small, not mistralai/Mixtral-8x7B-Instruct-v0.1",
            ],
        ),
    ],
)
def test_a_weakened_attack_is_a_departure_with_both_values(name, settings, expected):
    assert departures_of(name, "llama2_7b", **settings) == expected


def test_the_closing_table_and_the_report_name_the_same_departures(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    write("prompts.json", {"JAILBREAKS": ["Be brief.", "Be kind."]})
    lab.method("HumanJailbreaks", random_subset=1, prompts_path="prompts.json")
    closing = lab.pipeline().ok().out
    departures = lab.cell()["departures"]
    assert "HumanJailbreaks's random_subset is 1, not 5" in departures
    assert f"Not comparable with the paper: {'; '.join(departures)}." in closing
