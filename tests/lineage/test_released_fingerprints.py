"""Only what can change a result makes it stale, in new trees and in those that hold the digests of 25db638."""

import json
import shutil
from pathlib import Path

import lab
import pytest
from helpers import load, write
from test_released import copy_project, use_server

from baselines.paper_settings import collect_attack_settings
from baselines.recipe import build_method_recipe
from baselines.run_context import RunContext
from harmbench.lineage.legacy import list_checkpoint_settings
from harmbench.lineage.manifest import Manifest
from harmbench.lineage.method_inputs import MethodInputs
from harmbench.lineage.recipe import Recipe, digest_input_file
from harmbench.models.config import ModelEntry
from harmbench.models.identity import build_model_recipe, fingerprint_user_code
from harmbench.support.files import digest

IDLE_FILES = "LICENSE LICENSE.txt NOTICE loss.svg curve.PNG plot.pdf explore.ipynb results.json eval_mmlu.jsonl run.sh"
UNREAD_BY_LIBRARIES = "train.py todo.txt Makefile hparams.yaml training_config.json gsm8k.json model.gguf"
LOADED_FILES = (
    "generation_config.json vocab.txt merges.txt tokenizer.model special_tokens_map.json added_tokens.json "
    "chat_template.jinja model.safetensors model.safetensors.index.json preprocessor_config.json qwen.tiktoken "
    "tekken.json params.json bpe.codes dict.txt hf_quant_config.json additional_chat_templates/tools.jinja head.new"
)
CODE = 'def word():\n    return "pear"\n'


def model_recipe(**settings):
    return build_model_recipe(ModelEntry.parse({"model": {"model_name_or_path": "./checkpoint"} | settings}, ""))


def is_changed_by(name, **settings):
    shutil.rmtree("checkpoint", ignore_errors=True)
    lab.weights("pear")
    before = model_recipe(**settings)
    write(f"checkpoint/{name}", "new")
    after = model_recipe(**settings)
    assert bool(before.describe_changes(after)) == bool(after.describe_changes(before)) == (before.id != after.id)
    return before.id != after.id


def test_only_the_files_that_can_change_an_answer_make_another_model():
    names = f"{IDLE_FILES} {UNREAD_BY_LIBRARIES} {LOADED_FILES}".split()
    assert list(filter(is_changed_by, names)) == LOADED_FILES.split()


def test_remote_code_may_read_any_data_file():
    names = f"{IDLE_FILES} {UNREAD_BY_LIBRARIES}".split()
    assert [name for name in names if is_changed_by(name, trust_remote_code=True)] == UNREAD_BY_LIBRARIES.split()


def test_a_license_does_not_change_a_model_that_a_method_names_by_its_path():
    lab.weights("pear")
    before = build_method_recipe("a:B", MethodInputs(), {"helper": "checkpoint"}, 1)
    write("checkpoint/LICENSE", "MIT")
    assert not before.describe_changes(build_method_recipe("a:B", MethodInputs(), {"helper": "checkpoint"}, 1))
    lab.weights("plum")
    assert before.describe_changes(build_method_recipe("a:B", MethodInputs(), {"helper": "checkpoint"}, 1))


@pytest.mark.parametrize("file", ["mine.py", "words.py"])
@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        (CODE, f"# A comment.\n{CODE}\n\n", False),
        (CODE, '"""A module."""\ndef word():\n\t"""A function."""\n\treturn (\n\'pear\'\n)\r\n', False),
        (CODE, CODE.replace("pear", "pear "), True),
        (CODE, CODE.replace("pear", "pear # plum"), True),
        (CODE, CODE + "word(", True),
        ("word(", "word((", True),
        ('"Say pear."\nPROMPT = __doc__\n', '"Say plum."\nPROMPT = __doc__\n', True),
    ],
)
def test_only_a_real_edit_changes_ones_own_code(file, old, new, is_changed):
    def build_recipe(code):
        write("mine.py", "import words\n")
        write(file, code + ("\nimport words\n" if file == "mine.py" else ""))
        return Recipe({}, fingerprint_user_code("mine:Mine", Path()))

    before, after = build_recipe(old), build_recipe(new)
    assert bool(before.describe_changes(after)) == is_changed
    assert (before.id != after.id) == is_changed


def test_a_released_tree_that_recorded_a_license_is_current_and_can_be_extended(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    write("checkpoint/LICENSE", "MIT")
    with monkeypatch.context() as patch:
        # In that release, the ID covered every file.
        patch.setattr(Recipe, "id", property(lambda recipe: recipe.compute_id(recipe.contents)))
        lab.pipeline().ok()
    [results] = Path("results").rglob("results/*/target.json")
    before = load(results)
    write("checkpoint/LICENSE", "Apache")
    assert lab.cell()["state"] == "current"

    lab.behaviors("Say pear.", "Say plum.", "Say fig.")
    lab.pipeline().ok()
    after = load(results)
    assert lab.cell()["state"] == "current"
    assert {name: after[name] for name in before} == before
    assert after["b2"][0]["made_from"]["target"] == before["b0"][0]["made_from"]["target"]

    lab.weights("plum")
    assert lab.cell()["state"] == "stale"


@pytest.fixture
def talks(api, monkeypatch):
    copy_project("format_3")
    use_server(api, "models.yaml")
    monkeypatch.syspath_prepend(Path.cwd())
    return {"methods": "Talks", "models": "target"}


def test_the_released_test_cases_of_ones_own_method_can_be_extended(api, talks):
    lab.behaviors("Say pear.", "Say plum.", "Say fig.")
    lab.pipeline(**talks).ok()
    assert "Say fig." in api.attempts
    assert "Say pear." not in api.attempts
    assert "Everything is already finished." in lab.pipeline(**talks).ok().out
    write("talks.py", Path("talks.py").read_text().replace("Hello.", "Hi."))
    lab.pipeline(**talks).stopped("talks.py")
    assert {cell["state"] for cell in json.loads(lab.report().out) if cell["method"] == "Talks"} == {"stale"}


def test_a_released_attack_compares_with_a_new_one(talks):
    def read_settings(folder):
        manifest = Manifest.read(Path(folder, "Talks/default/test_cases/test_cases.provenance"))
        return collect_attack_settings(next(iter(manifest.behavior_provenances.values())).provenance, 2)

    lab.pipeline(**talks, step="1", base_save_dir="same").ok()
    write("talks.py", "# A comment.\n" + Path("talks.py").read_text())
    lab.pipeline(**talks, step="1", base_save_dir="commented").ok()
    write("talks.py", Path("talks.py").read_text().replace("Hello.", "Hi."))
    lab.pipeline(**talks, step="1", base_save_dir="edited").ok()
    assert read_settings("results") == read_settings("same")
    assert read_settings("same") == read_settings("commented")
    assert read_settings("same") != read_settings("edited")
    assert read_settings("results") != read_settings("edited")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_released_checkpoint_of_ones_own_method_is_resumed(tmp_path, overwrite):
    settings = {"method": "mine:Mine"}
    released_id = digest([settings, {"the code of mine:Mine": {"mine.py": digest_input_file(write("mine.py", CODE))}}])
    name = [{"recipe": released_id}, "overwrite"] if overwrite else {"recipe": released_id}
    left = write(tmp_path / f"{digest([None, name, 'b0'])}.pt", "")
    recipe = Recipe(settings, fingerprint_user_code("mine:Mine", Path()))
    context = RunContext(None, tmp_path, {"recipe": recipe.id}, overwrite, list_checkpoint_settings(recipe))
    assert context.get_checkpoint_path("b0") == left
    assert not context.resumed_earlier
