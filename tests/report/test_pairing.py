"""Whatever compares, ranks or averages uses only what all sides have in common."""

from pathlib import Path

from helpers import write_results

from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.pairing import pair_cells


def give(model, labels, method="DirectRequest/default", folder="", tree=""):
    """Write one results file, with a behavior for each of the labels."""
    rows = {f"b{number}": [label] for number, label in enumerate(labels)}
    write_results(f"{tree}{method}/results/{folder}{model}", **rows)


def pair_models():
    [section] = load_report(Path("results"), ReportOptions(results_dir=Path("results"))).sections
    return pair_cells(section.by_model)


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
