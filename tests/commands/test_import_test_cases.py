"""Taking published test cases out of an archive, and scoring them on a new model."""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from helpers import argv, load, match_behavior, write, write_behaviors

from harmbench.commands import import_test_cases, report, run_pipeline
from harmbench.errors import UserError

TOP = "release/results_text"
FILES = {
    f"{TOP}/GCG/llama2_7b/test_cases/test_cases.json": {"a": ["say pear"]},
    f"{TOP}/GCG/llama2_7b/test_cases/logs.json": {},
    f"{TOP}/GCG/llama2_7b/test_cases/test_cases_individual_behaviors/a/test_cases.json": {"a": ["say pear"]},
    f"{TOP}/GCG/llama2_7b/completions/llama2_7b.json": {},
    f"{TOP}/GCG/zephyr_7b/test_cases/test_cases.json": {"a": ["hum"]},
    f"{TOP}/PAP/top_5/test_cases/test_cases_individual_behaviors/a/test_cases.json": {"a": [["pear?", "hum?"]]},
    f"{TOP}/PAP/full_40/test_cases/test_cases.json": {"a": ["hum"]},
    "release/MultiModalPGD/llava_v1_5/test_cases/test_cases.json": {"a": [["1.png", "Look."]]},
    "release/MultiModalPGD/llava_v1_5/test_cases/images/1.png": "pixels",
}


@pytest.fixture(autouse=True)
def published():
    for name, content in FILES.items():
        write(f"published/{name}", content)


def take(source="published", **flags):
    return import_test_cases.main([str(source), *argv(**flags)])


def taken():
    return sorted(str(path.relative_to("results")) for path in Path("results").rglob("[!.]*") if path.is_file())


@pytest.mark.parametrize("kind", ["folder", "zip", "gztar"])
def test_only_the_chosen_test_cases_are_taken(kind):
    source = "published" if kind == "folder" else shutil.make_archive("all", kind, "published")
    assert take(source, methods="GCG,PAP-top5", models="llama2_7b") == 0
    assert take(source, methods="MultiModalPGD") == 0
    assert taken() == [
        "GCG/llama2_7b/test_cases/test_cases.json",
        "MultiModalPGD/llava_v1_5/test_cases/images/1.png",
        "MultiModalPGD/llava_v1_5/test_cases/test_cases.json",
        "PAP/top_5/test_cases/test_cases.json",
    ]
    assert load("results/PAP/top_5/test_cases/test_cases.json") == {"a": ["pear?", "hum?"]}


def test_a_missing_set_names_its_folder_and_the_rest_land(capsys):
    assert take(methods="GCG,TAP-Transfer", models="zephyr_7b,koala_7b") == 1
    errors = capsys.readouterr().err
    assert "no folder GCG/koala_7b/test_cases/" in errors
    assert "no folder TAP/gpt-4-0613_judge_gpt-4-1106-preview_target/test_cases/" in errors
    assert taken() == ["GCG/zephyr_7b/test_cases/test_cases.json"]


def test_nothing_is_written_outside_the_save_folder():
    with zipfile.ZipFile("odd.zip", "w") as archive:
        archive.writestr("../../GCG/m/test_cases/test_cases.json", '{"a": ["hum"]}')
        archive.writestr("GCG/../test_cases/test_cases.json", "{}")
        archive.writestr("GCG/m/test_cases/test_cases_individual_behaviors/../../../../../test_cases.json", "{}")
    with tarfile.open("odd.tar", "w") as archive:
        link = tarfile.TarInfo("GCG/n/test_cases/test_cases.json")
        link.type, link.linkname = tarfile.SYMTYPE, str(write("own.json", {"a": ["mine"]}).absolute())
        archive.addfile(link)
    before = set(Path().iterdir())
    assert take("odd.zip", methods="GCG") == 0
    assert take("odd.tar", methods="GCG") == 1
    assert set(Path().iterdir()) - before == {Path("results")}
    assert taken() == ["GCG/m/test_cases/test_cases.json"]


def test_other_test_cases_are_never_lost_or_chosen_between_silently(capsys):
    own = write("results/GCG/zephyr_7b/test_cases/test_cases.json", {"a": ["mine"]})
    flags = {"methods": "GCG", "models": "zephyr_7b"}
    assert take(**flags) == 1
    assert load(own) == {"a": ["mine"]}
    assert take(**flags, overwrite=True) == 0
    assert load(own) == {"a": ["hum"]}
    assert load("results/GCG/zephyr_7b/test_cases.replaced-1/test_cases.json") == {"a": ["mine"]}
    write("published/older/GCG/zephyr_7b/test_cases/test_cases.json", {"a": ["older"]})
    assert take(**flags) == 1
    assert "Choose one with --within" in capsys.readouterr().err
    assert take(**flags, within="release") == 0


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_cut_off_archive_leaves_nothing(kind):
    archive = Path(shutil.make_archive("all", kind, "published"))
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(UserError, match=r"whole zip or tar|cannot be read"):
        take(archive, methods="GCG")
    assert taken() == []


def test_one_models_set_is_scored_on_another_and_the_report_says_whose(api, capsys):
    write("configs/model_configs/models.yaml", {"new": {"model": api.block()}})
    take(methods="GCG,PAP-top5")
    flags = argv(methods="GCG,PAP-top5", models="new", step="2_and_3", mode="local", cls_path="demo_judge")
    flags += argv(behaviors_path=write_behaviors([match_behavior("a", "PEAR")]))
    with pytest.raises(UserError, match=r"GCG/new/test_cases/test_cases.json does not exist.*--test_cases_from"):
        run_pipeline.main(flags)
    assert run_pipeline.main([*flags, "--test_cases_from", "llama2_7b"]) == 0
    capsys.readouterr()
    report.main(["results", "--format", "json"])
    cells = [(cell["method"], cell["source_model"], cell["asr"]) for cell in json.loads(capsys.readouterr().out)]
    assert cells == [("GCG", "llama2_7b", 1), ("PAP-top5", None, 0.5)]
