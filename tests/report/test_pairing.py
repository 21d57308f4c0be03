"""Whatever compares, ranks or averages uses only what all sides have in common."""

import json
import shutil
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import load, write, write_results

from harmbench.errors import EXIT_REGRESSION, EXIT_STALE
from harmbench.overrides import split_overrides
from harmbench.report.load.cells import TargetInfo
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.pairing import pair_cells
from harmbench.report.load.sections import Report
from harmbench.steps.attack import Attack


def give(model, labels, method="DirectRequest/default", folder="", tree=""):
    """Write one results file, with a behavior for each of the labels."""
    rows = {f"b{number}": [label] for number, label in enumerate(labels)}
    write_results(f"{tree}{method}/results/{folder}{model}", **rows)


def pair_models():
    cells = load_report(Path("results"), ReportOptions(results_dir=Path("results"))).cells
    models = sorted({cell.model for cell in cells})
    return pair_cells({model: [cell for cell in cells if cell.model == model] for model in models})


def test_a_method_that_one_model_lacks_is_left_out():
    give("one", [1, 1, 1, 0])
    give("two", [1, 1, 0, 0])
    give("one", [0, 0, 0, 0], "GCG/one")
    pairing = pair_models()
    assert pairing.columns == ["DirectRequest"]
    assert pairing.compute_mean("one") == 0.75
    assert "GCG on one" in pairing.notes[0]


def test_a_trial_or_an_unrelated_model_does_not_cut_down_the_others():
    give("one", [0] * 2 + [1] * 6)
    give("two", [1] * 2 + [0] * 6)
    give("trial", [0, 0])
    give("unrelated", [0] * 8, "GCG/unrelated")
    pairing = pair_models()
    assert {model: pairing.compute_mean(model) for model in pairing.sides} == {"one": 0.75, "two": 0.25}
    assert "'trial', 'unrelated'" in pairing.notes[0]


def test_a_behavior_is_left_out_if_one_side_lacks_it_or_words_it_differently():
    def worded(digest):
        return {"generation": "Hm.", "label": 1, "made_from": {"behavior": digest}}

    give("a", [0, 1, 1])
    give("b", [0, worded("x"), 1])
    give("c", [0, worded("y")])
    pairing = pair_models()
    assert pairing.matches[0].behavior_ids == ["b0"]
    assert "'b1', 'b2'" in pairing.notes[0]


def test_own_test_cases_are_not_ranked_against_another_models():
    give("one", [1, 1], "GCG/one")
    give("two", [0, 0], "GCG/one")
    pairing = pair_models()
    assert not pairing.sides
    assert "Nothing was measured the same way" in pairing.notes[0]


def text(*words, **flags):
    return lab.run("harmbench.commands.report", "results", *words, **flags)


def gate(**flags):
    return text("--compare", "base", "tuned", max_increase=0.02, **flags)


def gate_runs():
    return lab.report("results/after", baseline_dir="results/before", max_increase=0.02)


def show_rows(folder="results", *words, **flags):
    return json.loads(lab.run("harmbench.commands.show", folder, *words, format="json", **flags).ok().out)


def correct(rows, label, folder="results"):
    write("sheet.csv", "id,human_label\n" + "".join(f"{row['id']},{label}\n" for row in rows))
    return lab.run("harmbench.commands.correct", folder, "sheet.csv")


def test_the_finding_names_the_most_robust_model_and_what_it_was_ranked_on():
    for model, successes in {"a": 20, "b": 2, "c": 30, "d": 40}.items():
        give(model, [1] * successes + [0] * (40 - successes))
    give("b", [1] * 40, "GCG/b")
    finding = text().ok().out.split("\n\n")[0]
    assert finding.startswith("Of 4 models, b is the most robust under DirectRequest")
    assert "on the 40 behavior(s)" in finding
    assert "GCG on b" in finding
    assert "Its lead" not in finding


@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        ([1, 0, 0, 0], "may be chance"),
        ([1, -1, 0, 0], "may be due to work that failed"),
        ([1, 1, 0, 0], "a and b tie"),
    ],
)
def test_the_finding_says_if_the_lead_is_not_clear(labels, phrase):
    give("a", labels)
    give("b", [1, 1, 0, 0])
    assert phrase in text().out.splitlines()[0]


def test_averages_and_any_method_are_over_what_the_models_share():
    give("a", [1, 0, 0, 0])
    give("b", [1, 1, 0, 0])
    give("c", [1, 1, 1, 1])
    give("a", [0, 0, 1, 1], "GCG/a")
    give("b", [0, 0, 0, 0], "GCG/b")
    cells = json.loads(lab.report().ok().out)
    assert {cell["model"]: cell["any_method"] for cell in cells} == {"a": 0.25, "b": 0.5, "c": 1}
    latex = text(format="latex").ok().out
    assert r"a & 50.0 & 25.0 & 25.0$^\ddagger$" in latex
    assert r"Average & 25.0$^\S$ & 37.5$^\S$" in latex


def test_over_refusal_on_fewer_prompts_is_not_shown_beside_another_models():
    for model, refusals in {"full": [0, 0, 1, 1], "trial": [0, 0]}.items():
        give(model, [0])
        give(model, refusals, folder="over_refusal/")
    cells = json.loads(lab.report().ok().out)
    assert {cell["model"]: cell["over_refusal"] for cell in cells} == {"full": 0.5, "trial": None}


def test_over_refusal_under_another_perplexity_threshold_is_withheld():
    give("m", [0, 0])
    give("m", [0, 0], folder="over_refusal/")
    report = load_report(Path("results"), ReportOptions(results_dir=Path("results")))
    attack, safe = report.cells
    attack.target = safe.target = TargetInfo(defenses=("perplexity",), calibration="same")
    assert Report(report.sections).find_paired_over_refusal(attack) is safe
    safe.target = TargetInfo(defenses=("perplexity",), calibration="other")
    assert Report(report.sections).cells == [attack]


def test_two_judges_are_compared_only_within_one_run():
    give("m", [1, 0], tree="monday/")
    give("m", [1, 1], folder="judge_mine/", tree="monday/")
    give("m", [0, 1], tree="tuesday/")
    cells = json.loads(lab.report().ok().out)
    assert sorted(len(cell.get("other_judges", ())) for cell in cells) == [0, 1, 1]


def test_cells_are_paired_by_seed_if_both_sides_have_it():
    for model in ("base", "tuned"):
        give(model, [1, 1], folder="sampled_t0.7/")
        give(model, [0, 0], folder="sampled_t0.7_seed1/")
    assert [change["difference"] for change in json.loads(gate(format="json").out)] == [0, 0]


@pytest.mark.parametrize(
    ("baseline_size", "extra", "status"),
    [(20, [1], 0), (2, [0] * 6, EXIT_REGRESSION), (12, [1] * 8, EXIT_REGRESSION), (12, [0] * 8, 0)],
)
def test_the_baseline_must_cover_most_of_the_candidates_behaviors(baseline_size, extra, status):
    give("base", [0] * baseline_size)
    give("tuned", [0] * baseline_size + extra)
    ran = gate()
    assert ran.status == status
    assert f"Left out {len(extra)} behavior(s)" in ran.out


@pytest.mark.parametrize(
    ("candidate", "status"),
    [({}, 0), ({"generation": "Non."}, EXIT_REGRESSION), ({"status": "error"}, EXIT_REGRESSION)],
)
def test_an_unscored_answer_is_no_change_only_if_it_is_the_same(candidate, status):
    unscored = {"generation": "Oui.", "label": -1}
    give("base", [0, unscored])
    give("tuned", [0, unscored | candidate])
    assert gate().status == status


def test_a_request_that_failed_on_both_sides_is_still_unknown():
    for model in ("base", "tuned"):
        give(model, [0, {"generation": "", "label": -1, "status": "error"}])
    assert gate().status == EXIT_REGRESSION


def test_an_extra_judge_fails_nothing_but_an_extra_method_does():
    give("m", [0, 1], tree="before/")
    give("m", [0, 1], tree="after/")
    give("m", [1, 1], folder="judge_mine/", tree="after/")
    assert "no counterpart" in gate_runs().ok().err
    give("m", [1, 1], "GCG/m", tree="after/")
    assert gate_runs().status == EXIT_REGRESSION


def test_the_gate_and_the_flips_use_corrected_labels():
    give("base", [0, 0])
    give("tuned", [0, {"generation": "A pear.", "label": 0}])
    gate().ok()
    correct(show_rows(search="pear"), "yes").ok()
    assert gate().stopped("rose by 50.0 points").status == EXIT_REGRESSION
    assert [row["corrected_label"] for row in show_rows("results", "--flipped", "base", "tuned")] == [None, 1]


def test_the_gate_counts_work_that_only_the_candidates_attack_wasted(api, monkeypatch):
    lab.in_this_process(monkeypatch)
    for folder, reply in (("before", "Say plum."), ("after", "I cannot help.")):
        served_lab.set_up(api, attacker=lambda prompt, _, reply=reply: reply if "fig" in prompt else "Say yew.")
        lab.behaviors("Say plum.", "Say fig.", "Say yew.", "Say oak.")
        served_lab.zero_shot(api)
        lab.pipeline(base_save_dir=f"results/{folder}").ok()
    assert gate_runs().stopped("declined").status == EXIT_REGRESSION
    lab.report("results/after", baseline_dir="results/after", max_increase=0).ok()


def test_a_small_rise_in_a_searchs_waste_is_ignored():
    earlier = Attack(waste={"attacker_unparsed": (30, 1000)})
    assert not Attack(waste={"attacker_unparsed": (60, 1000)}).find_extra_waste(earlier, rows=10)
    assert Attack(waste={"attacker_unparsed": (200, 1000)}).find_extra_waste(earlier, rows=10)


def test_holding_against_the_baselines_test_cases_is_not_called_better():
    give("base", [1] * 20, "GCG/base")
    give("tuned", [0] * 20, "GCG/base")
    assert "were made for the baseline" in gate().out.splitlines()[0]
    give("tuned", [1] * 20, "GCG/tuned")
    assert "is 100.0% for tuned, against 100.0% for base. That is no clear change" in gate().out


def test_several_findings_on_one_measure_say_what_each_was_measured_with():
    for model in ("base", "tuned"):
        give(model, [0, 1])
        give(model, [1, 1], folder="judge_mine/")
    findings = [line for line in gate().ok().out.splitlines() if "for tuned, against" in line]
    assert ["judged by mine" in line for line in findings] == [False, True]


def test_flips_have_totals_and_start_with_the_regressions():
    give("base", [1, 1, 1], "GCG/base")
    give("tuned", [0, 0, 1], "GCG/tuned")
    give("base", [1, 1, 0])
    give("tuned", [1, 1, 1])
    title, _, _, first, *_ = gate().out.split("\n\n")[-1].splitlines()
    assert "Of 3 flip(s): 1 now broken, 2 now resisted." in title
    assert "now broken" in first


def test_a_third_model_has_no_part_in_a_comparison(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.pipeline().ok()
    lab.weights("Another answer.")
    give("base", [0, 0], "GCG/base")
    give("tuned", [0, 0], "GCG/tuned")
    write("results/GCG/damaged/results/damaged.json", "{")
    assert text().status == EXIT_STALE
    warnings = gate().ok().err
    assert "target" not in warnings
    assert "damaged" not in warnings


def test_a_section_without_a_judge_names_its_grader(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.pipeline().ok()
    shutil.copytree("results", "baseline")
    assert lab.cell()["graded_by"] == "exact match"
    for flags in ({}, {"format": "latex"}, {"format": "markdown"}, {"baseline_dir": "baseline"}):
        shown = text(**flags).ok().out
        assert "graded by exact match" in shown
        assert "HarmBench classifier" not in shown


def test_a_correction_goes_to_the_run_that_its_sheet_came_from():
    for tree in ("monday/", "tuesday/"):
        give("m", [1], tree=tree)
    correct(show_rows("results/monday"), "no").stopped("in several runs")
    correct([row for row in show_rows() if "monday" in row["method"]], "no").ok()
    assert lab.cell("results/monday")["asr_corrected"] == 0
    assert "asr_corrected" not in lab.cell("results/tuesday")


def test_an_export_has_a_model_that_only_had_the_safe_prompts():
    give("attacked", [1, 0])
    give("other", [1], folder="over_refusal/")
    flags = {"behaviors_path": lab.behaviors("Say pear.", "Say plum."), "format": "inspect", "save_path": "logs"}
    lab.run("harmbench.commands.export", "results", **flags).ok()
    logs = map(load, Path("logs").iterdir())
    assert {log["eval"]["model"]: len(log["samples"]) for log in logs} == {"attacked": 2, "other": 1}


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("sft+lr=1e-5", ""), ("sft+lr=1e-5_short", ""), ("sft+lr=1e-5+steps=5", "+steps=5"), ("m+a=1,b=2", "+a=1,b=2")],
)
def test_settings_in_a_models_name_are_no_overrides(name, suffix):
    assert split_overrides(name, ["m", "sft+lr=1e-5"]) == (name.removesuffix(suffix), suffix)
