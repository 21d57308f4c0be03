"""Folders, hub names and globs in place of entries, and a user's models file over the shipped one."""

from pathlib import Path

import pytest
from helpers import SMOLLM, write

from harmbench.errors import UserError
from harmbench.judges.selection import find_judge
from harmbench.models.config import ModelsFile
from harmbench.models.named import add_model_entry, build_model_entry, deduplicate_models, find_models


def names(*references):
    models = ModelsFile()
    found = deduplicate_models([model for reference in references for model in find_models(reference, models)], models)
    return [(model.name, model.source) for model in found]


@pytest.fixture(autouse=True)
def folders():
    for folder in ("a/step-10", "a/step-9", "b/step-9", "a/lr=1,b=2", "llama2_7b"):
        Path("runs", folder).mkdir(parents=True)


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["llama2_7b"], [("llama2_7b", None)]),
        (["org/name", "org/name@v2"], [("org--name", "org/name"), ("org--name@v2", "org/name@v2")]),
        (["runs/a/step-9/", "./runs/a/step-9"], [("step-9", "./runs/a/step-9")]),
        (["runs/a/step-*"], [("step-9", "./runs/a/step-9"), ("step-10", "./runs/a/step-10")]),
        (["runs/*/step-9"], [("a--step-9", "./runs/a/step-9"), ("b--step-9", "./runs/b/step-9")]),
        (["runs/a/step-9", "other=runs/b/step-9"], [("step-9", "./runs/a/step-9"), ("other", "./runs/b/step-9")]),
        (["runs/a/lr*"], [("lr=1,b=2", "./runs/a/lr=1,b=2")]),
    ],
)
def test_each_gets_a_readable_name_that_a_job_can_be_given(references, expected):
    assert names(*references) == expected
    for model in (model for reference in references for model in find_models(reference, ModelsFile())):
        given_to_jobs = add_model_entry(ModelsFile(), model).references.get(model.name, model.name)
        assert find_models(given_to_jobs, ModelsFile()) == [model]


@pytest.mark.parametrize(
    ("references", "message"),
    [
        (["runs/a/step-9", "runs/b/step-9"], "both be saved as 'step-9'.*NAME=./runs/b/step-9"),
        (["runs/llama2_7b"], "An entry of models.yaml and ./runs/llama2_7b would both"),
        (["runs/c*"], "No folder matches"),
        (["runs/a/step-8"], "does not exist"),
        (["llama2_7"], "Did you mean 'llama2_7b'"),
    ],
)
def test_what_cannot_be_named(references, message):
    with pytest.raises(UserError, match=message):
        names(*references)


def test_a_named_model_takes_the_settings_of_its_bases_entry():
    base = "meta-llama/Llama-2-70b-chat-hf"
    write("tuned/adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": base})
    entry = build_model_entry("./tuned", ModelsFile(), takes_images=False)
    assert entry["num_gpus"] == 2
    assert entry["model"]["chat_template"] == "llama-2"
    assert entry["model"]["adapter"] == "./tuned"
    write("tuned/chat_template.jinja", "{{ messages[0].content }}")
    assert "chat_template" not in build_model_entry("./tuned", ModelsFile(), takes_images=False)["model"]
    block = build_model_entry(f"{SMOLLM}@main", ModelsFile(), takes_images=False)["model"]
    assert block["model_name_or_path"] == SMOLLM
    assert block["revision"] == "main"
    assert block["dtype"] == "float32"


def test_a_users_file_lies_over_the_shipped_one():
    own = {"model": {"model_name_or_path": "org/name"}}
    models = ModelsFile(write("own.yaml", {"mine": own, "llama2_7b": own}))
    assert [models.get_entry(name).model.model_name_or_path for name in ("llama2_7b", "smollm2_135m")] == [
        "org/name",
        SMOLLM,
    ]
    assert "{generation}" in find_judge("demo_judge", models).load_prompts()["prompt"]
    assert models.list_target_names() == ["mine", "llama2_7b"]
