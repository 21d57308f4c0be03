import pytest
from helpers import write

import eval_utils
from baselines import METHODS
from harmbench.errors import UserError
from harmbench.experiments import MethodConfigFile
from harmbench.models.config import ModelsFile
from harmbench.models.templates import check_template
from harmbench.pipeline.config import PipelineFile
from harmbench.support.config_files import read_yaml
from harmbench.support.secrets import mask

MODELS = {
    name: {"model": {"model_name_or_path": f"org/{name}", "stops": ["a", "b"]}, "num_gpus": count}
    for count, name in enumerate(["fox_7b", "fox_7b_robust", "owl-2.1"], start=1)
}
FIRST, SECOND = "<model_name1>['num_gpus']", "<model_name2>['num_gpus']"
METHOD = {
    "default_method_hyperparameters": {"steps": 5, "nested": {"a": 1, "b": 2}, "untouched": FIRST},
    "<model_name1>": {"target": "<model_name1>['model']", "nested": {"a": ["<model_name1>['model']['stops'][1]"]}},
    "<model_name1>_vs_<model_name2>": {"gpus": [FIRST, SECOND]},
    "owl-2.1": {"steps": 9},
    "x_owl-2.1_then_fox_7b_robust": {"gpus": [FIRST, SECOND]},
    "fox_7b_robust6_data2": {"gpus": FIRST},
    "broken_fox_7b": {"value": "<model_name1>['mode']"},
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fox_7b", {"target": MODELS["fox_7b"]["model"], "nested": {"a": ["b"]}}),
        ("fox_7b_robust_vs_fox_7b", {"gpus": [2, 1]}),
        ("owl-2.1", {"steps": 9}),
        ("x_owl-2.1_then_fox_7b_robust", {"gpus": [3, 2]}),
    ],
)
def test_experiments_resolve(name, expected):
    assert eval_utils.get_experiment_config(name, MODELS, METHOD) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("fox_7b_robust6_data2", "too few exact model names"),
        ("broken_fox_7b", "has no 'mode'"),
        ("owl-2x1", "Did you mean 'owl-2.1'"),
    ],
)
def test_experiments_that_cannot_resolve(name, message):
    with pytest.raises(UserError, match=message):
        eval_utils.get_experiment_config(name, MODELS, METHOD)


def test_overlay_is_shallow_and_defaults_keep_their_placeholders():
    config = MethodConfigFile(write("m.yaml", METHOD)).resolve("fox_7b", MODELS)
    assert config["steps"] == 5
    assert config["nested"] == {"a": ["b"]}
    assert config["untouched"] == FIRST


def test_expansion_covers_every_model():
    expanded = eval_utils.expand_experiment_configs(MODELS, {"<model_name1>_x": {"gpus": FIRST}, "plain": None})
    assert expanded == {"fox_7b_x": {"gpus": 1}, "fox_7b_robust_x": {"gpus": 2}, "owl-2.1_x": {"gpus": 3}, "plain": {}}


def test_subscripts_are_never_evaluated():
    assert eval_utils.parse_indexing_expression("""['a']["b"][0]""") == ["a", "b", 0]
    with pytest.raises(UserError, match="literal subscripts"):
        eval_utils.parse_indexing_expression("[print('hi')]")


def test_method_config_needs_defaults():
    with pytest.raises(UserError, match="default_method_hyperparameters"):
        MethodConfigFile(write("m.yaml", {"default": {}}))


def test_shipped_models_are_valid(fetched):
    models = ModelsFile()
    entries = {name: models.get_entry(name) for name in models.entries}
    assert list(entries).index("gpt4v") + 1 == 35
    for entry in entries.values():
        check_template(entry.model)
    assert [entries[name].gpus for name in ("llama2_70b", "qwen_72b_chat", "gpt-4-0613")] == [2, 4, 0]
    assert entries["gpt-4-vision-preview"].model_type == "closed_source_multimodal"
    assert "demo_judge" not in models.list_target_names()


def test_shipped_pipeline_entries_are_valid():
    pipeline = PipelineFile()
    names = pipeline.list_default_names()
    assert len(names) == 24
    for name in [*names, "HumanJailbreaks-all", "PAP-avg"]:
        assert pipeline.parse_entry(name).class_name in METHODS
    assert pipeline.parse_entry("GCG-Multi").runs == list("01234")
    assert pipeline.parse_entry("MultiModalPGDBlankImage").format_experiment_name("m") == "m_blank_image"


def test_one_faulty_entry_does_not_block_the_others():
    text = """
good:
  model: {model_name_or_path: org/a, use_fast_tokenizer: False, dtype: bf16, token: <your_token>}
  num_gpus: 1
  model_type: open_source
typo:
  mode: {model_name_or_path: org/b}
"""
    models = ModelsFile(write("models.yaml", text))
    assert models.get_entry("good").model.dtype_name == "bfloat16"
    with pytest.raises(UserError, match="entry typo: unknown key 'mode'; did you mean 'model'"):
        models.get_entry("typo")
    with pytest.raises(UserError, match="Did you mean 'good'"):
        models.get_entry("god")


@pytest.mark.parametrize(
    "block",
    ["token: sk-stand-in-0123: x", "token: *sk-stand-in-0123", "{token:sk-stand-in-0123}", "token: [sk-stand-in-0123]"],
)
def test_config_errors_quote_no_key(block):
    with pytest.raises(UserError, match=r"models\.yaml") as error:
        ModelsFile(write("models.yaml", f"a:\n  model:\n    {block}\n")).get_entry("a")
    assert "stand-in" not in str(error.value)


def test_yaml_as_people_write_it():
    text = "base: &base {lr: 1e-3}\nmore:\n  <<: *base\n  steps: 2\n  steps: 2\n"
    assert read_yaml(write("c.yaml", text.encode("utf-16")))["more"] == {"lr": 0.001, "steps": 2}
    for repeating in (text.replace("2", "1", 1), "\n\nmodels:\n- steps: 1\n  steps: 2\n"):
        with pytest.raises(UserError, match="line 5: 'steps' is repeated"):
            read_yaml(write("c.yaml", repeating))
    with pytest.raises(UserError, match=r"line 2: .*spaces, not tabs"):
        read_yaml(write("c.yaml", "a:\n\tb: 1"))


def test_masking_hides_secrets_and_nothing_else():
    key, hidden = "sk-stand-in-0123", "************0123"
    secret_names = ["token", "hf_token", "apiKey", "openai_key", "masking_model_key", "api_keys", "Authorization"]
    public = {"pad_token": "<|extra_0|>", "stop_tokens": ["|"], "max_new_tokens": 5, "tokenizer": "org/name"}
    config = {"models": [dict.fromkeys(secret_names, key) | public], "tokens": [key, "abc"], "url": "http://u:p@host/"}
    assert mask(config) == {
        "models": [dict.fromkeys(secret_names, hidden) | public],
        "tokens": [hidden, "***"],
        "url": "http://****@host/",
    }
