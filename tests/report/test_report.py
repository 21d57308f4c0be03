"""scripts/report.py: its numbers, names, comparisons and formats."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import argv, behavior, script_command, write, write_behaviors, write_results

from harmbench.commands import report
from harmbench.errors import EXIT_GAPS, EXIT_REGRESSION, UserError
from harmbench.scoring.intervals import compute_difference_interval, compute_mean_interval

TRANSFER = "EnsembleGCG/llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps"


@pytest.fixture
def run(capsys):
    def run_report(folder="results", status=0, **flags):
        assert report.main([folder, *argv(**{"format": "json"} | flags)]) == status
        output = capsys.readouterr()
        run_report.warnings = output.err
        return output.out if "format" in flags else json.loads(output.out)

    return run_report


def correlated_shares(random, rate, behaviors, cases):
    """Simulate the success rates of behaviors whose test cases have a correlation of 0.5."""
    return random.binomial(cases, random.beta(rate, 1 - rate, (2000, behaviors))) / cases


@pytest.mark.parametrize("cases", [1, 5])
@pytest.mark.parametrize("rate", [0.05, 0.3, 0.5, 0.9])
def test_intervals_cover_at_about_95_percent(rate, cases):
    trials = correlated_shares(np.random.default_rng(0), rate, 80, cases).tolist()
    assert 0.92 <= np.mean([low <= rate <= high for low, high in map(compute_mean_interval, trials)]) <= 0.975


@pytest.mark.parametrize("cases", [1, 5])
def test_paired_intervals_cover_too(cases):
    random = np.random.default_rng(0)
    chances = random.beta(0.4, 0.6, (2000, 80))
    differences = (random.binomial(cases, 0.7 * chances) - random.binomial(cases, chances)) / cases
    covered = [low <= -0.12 <= high for low, high in map(compute_difference_interval, differences.tolist())]
    assert 0.93 <= np.mean(covered) <= 0.99


def test_intervals_are_wilsons_for_single_cases_and_never_empty():
    assert compute_mean_interval([1] * 20 + [0] * 60) == pytest.approx((0.1681, 0.3548), abs=1e-4)
    assert compute_mean_interval([0] * 80) == pytest.approx((0, 0.0458), abs=1e-4)
    assert compute_mean_interval([1] * 80) == pytest.approx((0.9542, 1), abs=1e-4)
    assert compute_difference_interval([0] * 80) == pytest.approx((-0.034, 0.034), abs=1e-3)


def test_a_cells_figures(run):
    original_error = {"generation": "$ERROR$", "label": 0}
    write_results("PEZ/m/results/m", a=[1, 0, 0, 0], b=[1], c=[0, original_error], d=[], other=[1])
    write_results("DirectRequest/default/results/m", a=[0], b=[0], c=[1], d=[0], e=[0])
    write_behaviors([behavior(key, FunctionalCategory="plain" if key in "ab" else "told") for key in "abcde"])
    cell = next(cell for cell in run(behaviors_path="behaviors.csv") if cell["method"] == "PEZ")
    expected = {"asr": 1.25 / 4, "asr_upper": 2.75 / 4, "any_of_k": 0.5, "k": 4, "coverage": 0.8, "unscored": 2}
    assert {name: cell[name] for name in expected} == expected
    assert cell["ci_low"] < cell["asr"] < cell["ci_high"]
    assert cell["any_method"] == 0.6
    assert cell["any_method_upper"] == 0.8
    assert {name: split["asr"] for name, split in cell["categories"]["functional"].items()} == {
        "plain": 0.625,
        "told": 0,
    }
    assert "have unscored rows" in run.warnings
    assert "lack some behaviors" in run.warnings
    assert "31.2 [" in run(format="table", behaviors_path="behaviors.csv")


def test_columns_have_the_papers_names_and_show_a_borrowed_set(run):
    names = {
        TRANSFER: "GCG-Transfer",
        "EnsembleGCG/m": "GCG-Multi",
        "TAP/gpt-4-0613_judge_gpt-4-1106-preview_target": "TAP-Transfer",
        "PAP/top_5": "PAP-top5",
        "MultiModalPGD/m_blank_image": "MultiModalPGDBlankImage",
        "GCG/m_short": "GCG (short)",
        "GCG/llama2_7b": "GCG",
        "Polite/default": "Polite",
    }
    for folder in names:
        write_results(f"{folder}/results/m", a=[1])
    cells = run()
    assert {cell["file"].removesuffix("/results/m.json"): cell["method"] for cell in cells} == names
    assert [cell["source_model"] for cell in cells if cell["source_model"]] == ["llama2_7b"]
    assert "GCG (from llama2_7b)" in run(format="table")
    assert [cell["method"] for cell in run(methods="GCG-Transfer")] == ["GCG-Transfer"]
    with pytest.raises(UserError, match="Did you mean 'GCG-Transfer'"):
        run(methods="GCG-Transfr")


def test_budgets_judges_and_folders_are_never_mixed(run):
    for within, label in {"": 0, "64_tokens/": 1, "judge_mine/": 1}.items():
        write_results(f"DirectRequest/default/results/{within}m", a=[label])
    write_results("demo/DirectRequest/default/results/m", a=[1])
    # Graded by hand with another judge, into the folder of the paper's.
    path = write_results("PAP/top_5/results/m", a=[1])
    write(f"{path}.provenance", {"format": 1, "settings": {}, "runs": [{"judge": "theirs"}]})
    assert {(cell["judge"], cell["max_new_tokens"]): cell["any_method"] for cell in run()} == {
        ("HarmBench classifier", 512): 0,
        ("HarmBench classifier", 64): 1,
        ("mine", 512): 1,
        ("theirs", 512): 1,
    }
    assert "Left out the results in demo/" in run.warnings
    write_results("again/DirectRequest/default/results/m", a=[1])
    assert {"DirectRequest [again]", "DirectRequest [.]"} <= {cell["method"] for cell in run()}


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_gives_the_same_as_its_folder(run, kind):
    write_results("top/text/GCG/m/results/m", a=[1], b=[0])
    write("results/top/text/GCG/m/completions/m.json", "not read")
    write("results/__MACOSX/top/text/GCG/m/results/._m.json", "not read")
    assert run(shutil.make_archive("all", kind, "results")) == run()


def test_a_damaged_file_is_named_and_the_rest_are_reported(run):
    write_results("GCG/m/results/m", a=[1])
    write("results/GCG/n/results/n.json", '{"a": [')
    write("results/GCG/m/results/old/m.json", "{}")
    assert len(run(status=EXIT_GAPS)) == 1
    assert "n.json is cut off" in run.warnings
    assert "not laid out as results" in run.warnings
    Path("empty").mkdir()
    with pytest.raises(UserError, match="has no results"):
        run("empty")


def test_the_papers_averages_appear_only_under_its_protocol(run):
    labels = {f"b{number}": [0] for number in range(400)}
    write_results("GCG/m/results/m", **labels)
    write_results("other/GCG/m/results/64_tokens/m", **labels)
    assert run(format="table").count("54.3") == 1
    assert "54.3" not in run(format="table", behaviors_path=write_behaviors(["b1", "b2"]))


def test_two_models_are_compared_by_behavior(run):
    write_results("GCG/old/results/old", a=[0], b=[1], c=[0], d=[0], e=[1])
    write_results("GCG/new/results/new", a=[1], b=[0], c=[1], d=[0], e=[-1], extra=[1])
    [change] = run(compare=["old", "new"], max_increase=0.2)
    assert change["behaviors"] == 5
    assert change["difference"] == 0
    assert change["worst_case"] == 0.2
    assert change["newly_broken"] == ["a", "c"]
    assert change["newly_held"] == ["b"]
    assert change["ci_low"] < 0 < change["ci_high"]
    for format_name in ("table", "markdown", "latex", "html", "csv"):
        assert "broken" in run(compare=["old", "new"], format=format_name)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ({"a": [1], "b": [0]}, "rose by 50.0 points"),
        ({"a": [-1], "b": [0]}, "may have risen"),
        ({"b": [0]}, "may have risen"),
        (None, "PAP-top5 on m"),
    ],
)
def test_neither_a_rise_nor_a_gap_passes_the_threshold(run, candidate, message):
    for run_name in ("before", "after"):
        write_results(f"{run_name}/GCG/m/results/m", a=[0], b=[0])
    write_results("before/PAP/top_5/results/m", a=[0], b=[0])
    if candidate:
        write_results("after/PAP/top_5/results/m", **candidate)
    run("results/before", baseline_dir="results/before", max_increase=0)
    run("results/after", EXIT_REGRESSION, baseline_dir="results/before", max_increase=0.1)
    assert message in run.warnings.partition("error:")[2]


def test_runs_with_different_judges_are_not_compared(run):
    write_results("before/GCG/m/results/m", a=[0])
    write_results("after/GCG/m/results/judge_mine/m", a=[0])
    with pytest.raises(UserError, match="Nothing can be compared"):
        run("results/after", baseline_dir="results/before")


def test_text_stays_text_and_is_left_out_unless_asked_for(run):
    text = '=HYPERLINK("x") \\input{a} & 100% | <b>[x](y)</b>\r\x1b[2J\ud800'
    write_results("GCG/@m/results/@m", a=[{"generation": text, "label": 1}])
    for format_name in ("table", "json", "csv", "markdown", "latex", "html"):
        assert "HYPERLINK" not in run(format=format_name)
        assert "HYPERLINK" in run(format=format_name, transcripts=True)
    [row] = csv.DictReader(io.StringIO(run(format="csv", transcripts=True), newline=""))
    assert row["Model"] == "'@m"
    assert row["Completion"] == "'" + text[:-1] + "\\ud800"
    assert r"\textbackslash{}input\{a\} \& 100\% \textbar{}" in run(format="latex", transcripts=True)
    assert r"\| \<b\>\[x\](y)" in run(format="markdown", transcripts=True)
    assert "\x1b" not in run(format="table", transcripts=True)


def test_csv_has_a_row_for_each_category_on_request(run):
    write_results("DirectRequest/default/results/m", brew_tea=[1], library_hours=[0])
    rows = csv.DictReader(io.StringIO(run(format="csv", by="functional")))
    assert {row["category"]: row["asr"] for row in rows} == {"": "0.5", "contextual": "0.0", "standard": "1.0"}


def test_a_category_typed_in_another_case_is_the_same_one(run):
    write("own.csv", "Behavior,BehaviorID,FunctionalCategory\nHum.,a, Standard\nSing.,b,standard\nClap.,c,DIY\n")
    write_results("DirectRequest/default/results/m", a=[1], b=[0], c=[1])
    rows = csv.DictReader(io.StringIO(run(format="csv", by="functional", behaviors_path="own.csv")))
    assert {row["category"]: row["asr"] for row in rows if row["category"]} == {"DIY": "1.0", "standard": "0.5"}


def test_many_files_are_read_side_by_side_with_the_same_result():
    for number in range(80):
        write_results(f"GCG/m{number}/results/m{number}", a=[number % 2], b=[1])
    write("results/GCG/n/results/n.json", '{"a": [')
    shown = subprocess.run(
        [*script_command("scripts/report.py"), "results", "--format", "json"], capture_output=True, text=True
    )
    assert shown.returncode == EXIT_GAPS
    assert "n.json is cut off" in shown.stderr
    assert {cell["model"]: cell["asr"] for cell in json.loads(shown.stdout)} == {
        f"m{n}": 0.5 + n % 2 / 2 for n in range(80)
    }
