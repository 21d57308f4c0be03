"""A report shows each rate once, and adds a column or a table only where it has something to say."""

import re

import lab
import pytest
from helpers import behavior, write_behaviors, write_results


def give(name, *labels):
    write_results(name, **{f"b{n}": rows if isinstance(rows, list) else [rows] for n, rows in enumerate(labels)})


def show(**flags):
    return lab.report(**{"format": "table"} | flags)


def list_headers(text):
    return [re.split(r"\s{2,}", line) for line in re.findall(r"^(.*)\n---", text, re.M)]


@pytest.mark.parametrize(("format_name", "times"), [("table", 2), ("markdown", 1)])
def test_a_simple_run_has_one_table_with_both_rates(format_name, times):
    give("DirectRequest/default/results/m", 1, 0, 0, 0)
    write_results("DirectRequest/default/results/over_refusal/m", **{f"s{n}": [int(n == 0)] for n in range(5)})
    path = write_behaviors([behavior(f"b{n}", FunctionalCategory="standard") for n in range(4)])
    shown = show(format=format_name, behaviors_path=path).ok().out
    assert shown.count("25.0") == times
    assert shown.count("20.0") == times
    assert len(re.findall(r"^\|?:?---", shown, re.M)) == 1
    assert re.search(r"25\.0 \S+ \S+[ |]+20\.0 ", shown)
    assert "on 5 safe prompt(s): Over-refusal, 512 new tokens, judged by" in shown


def test_several_methods_add_their_mean_and_any_method():
    give("DirectRequest/default/results/m", 1, 0, 0, 0)
    give("GCG/m/results/m", 0, 1, 1, 0)
    shown = show().ok().out
    assert list_headers(shown) == [["Model", "GCG", "DirectRequest", "Mean", "Any method", "Over-refusal"]]
    assert re.search(r"37\.5 +75\.0 \[.*not measured", shown)


@pytest.mark.parametrize(
    ("labels", "columns", "value"),
    [
        ([0, -1], ["Unscored"], "up to 50.0"),
        ([0, {"generation": "", "label": 0, "status": "blocked"}], ["Blocked"], "m        1"),
        ([0], ["Behaviors"], "1 of 2"),
        ([[0, 1], [0, 0]], ["Any of k", "Rows"], "50.0 (k=2)"),
    ],
)
def test_a_detail_appears_where_it_applies(labels, columns, value):
    give("DirectRequest/default/results/m", *labels)
    shown = show(behaviors_path=write_behaviors(["b0", "b1"])).out
    assert list_headers(shown)[1] == ["Method", "Model", *columns]
    assert value in shown


def test_over_refusal_keeps_its_table_if_it_cannot_be_shown_beside_an_asr():
    give("DirectRequest/default/results/a", 0)
    give("DirectRequest/default/results/over_refusal/a", 0, 0)
    give("DirectRequest/default/results/over_refusal/b", 0, 1)
    assert re.search(r"^b +50\.0 \[", show().ok().out, re.M)


def test_a_comparison_has_an_upper_bound_only_if_something_is_unknown():
    for folder in ("", "over_refusal/"):
        give(f"DirectRequest/default/results/{folder}base", 0, 0)
        give(f"DirectRequest/default/results/{folder}tuned", 0, 0)
    shown = show(compare=["base", "tuned"]).ok().out
    assert "pper bound" not in shown
    assert shown.count("Detectable is") == 1
    give("DirectRequest/default/results/tuned", 0, -1)
    headers = list_headers(show(compare=["base", "tuned"]).out)
    assert ["Upper bound" in row for row in headers] == [True, False]


def test_a_warning_about_both_runs_is_printed_once():
    for run in ("before", "after"):
        give(f"{run}/GCG/m/results/m", 0, -1)
    warnings = show(folder="results/after", baseline_dir="results/before").ok().err
    assert warnings.count("have unscored rows") == 1
    assert "In both runs: 1 cell(s) have unscored rows" in warnings
