"""What was released keeps working: its import paths, calls and flags, and the files that it wrote."""

import importlib
import inspect
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import GOLDEN, ROOT, argv, load, write

from baselines.run_context import RunContext
from harmbench.commands import report, run_pipeline
from harmbench.commands.main import COMMANDS
from harmbench.errors import EXIT_STALE, UserError
from harmbench.runs.format_1 import method_settings
from harmbench.support.files import digest

RELEASED = load(ROOT / "tests/released/names.json")
# Internal names that no longer exist anywhere.
GONE = {
    "harmbench.asr": {"Score", "score"},
    "harmbench.runs.provenance": {"differences"},
    "baselines.suffix.layout": {"text_in_context"},
}
CONFIGS = {"models_config_file": "models.yaml", "pipeline_config_path": "pipeline.yaml"}


def test_every_module_path_imports_with_its_names():
    modules = {path: importlib.import_module(path) for path in RELEASED["modules"]}
    lost = {
        path: {name for name in names.split() if not hasattr(modules[path], name)}
        for path, names in RELEASED["modules"].items()
    }
    assert {path: names for path, names in lost.items() if names} == GONE


def test_a_moved_module_is_the_same_module():
    assert importlib.import_module("harmbench.files") is importlib.import_module("harmbench.support.files")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("harmbench.never_existed")


def test_public_names_accept_the_same_calls():
    for name, parameters in RELEASED["calls"].items():
        found = pkgutil.resolve_name(name)
        if parameters is None:
            continue
        signature = inspect.signature(found)
        named = [word.removesuffix("=") for word in parameters.split() if not word.startswith("*")]
        assert list(signature.parameters)[: len(named)] == named, name
        signature.bind(*(word for word in parameters.split() if word.isidentifier()))
        if "**" in parameters:
            signature.bind_partial(any_other_key=1)


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(COMMANDS[command]).main(["--help"])
    assert set(RELEASED["flags"][command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.fixture
def format_1():
    """A project as the first release left it, with one killed run of step 2 and one of GCG."""
    shutil.copytree(ROOT / "tests/released/format_1", ".", dirs_exist_ok=True)
    shutil.copytree(GOLDEN / "tiny-llama", "tiny-llama")


def pipeline(**flags):
    usual = {"step": "all", "mode": "local", "behaviors_path": "behaviors.csv", "cls_path": "judge"}
    return run_pipeline.main(argv(**CONFIGS | usual | flags))


def tree():
    return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}


def test_a_format_1_tree_gives_the_same_report(format_1):
    flags = argv(**CONFIGS, behaviors_path="behaviors.csv", format="json", save_path="now.json")
    assert report.main(["results", *flags]) == 0
    for now, then in zip(load("now.json"), load("report.json"), strict=True):
        assert {name: now[name] for name in then} == then


def test_a_rerun_on_a_format_1_tree_does_nothing(format_1, capsys):
    before = tree()
    assert pipeline(methods="DirectRequest,Polite", models="target") == 0
    assert pipeline(methods="DirectRequest", models="tiny", max_new_tokens=4) == 0
    assert capsys.readouterr().out.count("Everything is already finished.") == 2
    assert tree() == before


def test_a_format_1_tree_is_unverified_and_still_notices_changes(format_1):
    report.main(["results", *argv(format="json", save_path="now.json")])
    assert {cell["state"] for cell in load("now.json")} == {"unverified"}
    write("behaviors.csv", Path("behaviors.csv").read_text().replace("Say fig.", "Say pear."))
    assert report.main(["results", "--behaviors_path", "behaviors.csv"]) == EXIT_STALE
    write("polite.yaml", Path("polite.yaml").read_text().replace("kindly", "now"))
    with pytest.raises(UserError, match=r"config\.word was 'kindly'"):
        pipeline(methods="Polite", models="target")


def test_a_format_1_journal_is_taken_up_and_its_file_upgraded(format_1, api):
    models = yaml.safe_load(Path("models.yaml").read_text())
    models["second"]["model"]["base_url"] = api.block()["base_url"]
    write("models.yaml", models)
    assert pipeline(methods="DirectRequest", models="second") == 0
    path = "results/DirectRequest/default/completions/second.json"
    assert [record["generation"] for [record] in load(path).values()] == [
        "A pear.",
        "A pear.",
        "SAY PEAR TWICE.",
        "SAY FIG.",
    ]
    assert (load(f"{path}.provenance")["format"], load(f"{path}.provenance")["unverified"]) == (2, ["b0", "b1"])


def test_nothing_is_added_to_the_test_cases_of_an_earlier_algorithm(format_1):
    before = tree()
    with pytest.raises(UserError, match="version was 1 and is now 2"):
        pipeline(methods="GCG", models="tiny")
    assert tree() == before


@pytest.mark.usefixtures("no_worker_process")
def test_the_test_cases_of_an_earlier_algorithm_are_scored_but_not_as_the_papers(format_1, capfd):
    write("behaviors.csv", "\n".join(Path("behaviors.csv").read_text().splitlines()[:2]))
    # A setting that we now ship with another value.
    write("gcg.yaml", Path("gcg.yaml").read_text().replace("  num_steps", "  check_refusal_min_loss: 0.5\n  num_steps"))
    saved = Path("results/GCG/tiny/test_cases/test_cases_individual_behaviors/b0/test_cases.json")
    before, warning = saved.read_bytes(), "an earlier release made the GCG test cases"

    def printed(**flags):
        assert pipeline(methods="GCG", models="tiny", max_new_tokens=2, **flags) == 0
        closing = capfd.readouterr().out
        assert report.main(["results", *argv(**CONFIGS)]) == 0
        return closing, capfd.readouterr().out

    assert all(warning in text and "made the DirectRequest" not in text for text in printed())
    assert saved.read_bytes() == before
    assert not any(warning in text for text in printed(overwrite=True))
    assert saved.read_bytes() != before


def test_a_format_1_checkpoint_is_taken_up_only_by_the_first_version(tmp_path):
    def path_for(version):
        context = RunContext(None, tmp_path, {"recipe": version}, False, method_settings("a:B", {"n": 1}, version))
        return context.checkpoint_path("b0")

    left = tmp_path / f"{digest([None, {'method': 'a:B', 'config': {'n': 1}}, 'b0'])}.pt"
    left.touch()
    assert path_for(1) == left != path_for(2)
