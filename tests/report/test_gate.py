"""The gate between sampled cells, and what a comparison could have detected."""

import json

import lab
import numpy as np
import pytest
from helpers import write_results

from harmbench.errors import EXIT_REGRESSION, EXIT_UNDECIDED
from harmbench.scoring import gate
from harmbench.scoring.gate import GateDecision
from harmbench.scoring.sampling import SampleCounts


def pairs_of(before, after, samples):
    return [
        ([SampleCounts(old, samples)], [SampleCounts(new, samples)]) for old, new in zip(before, after, strict=True)
    ]


def test_worked_values():
    assert gate.estimate_sampling_error(pairs_of([2, 0, 5, 10], [4, 1, 5, 9], 10)) == pytest.approx(0.086603, abs=1e-6)
    assert gate.adjust_with_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    for count, expected in ((80, 0.099051), (320, 0.049525), (400, 0.044297)):
        differences = [1, -1] * (count // 20) + [0] * (count - count // 10)
        assert gate.compute_detectable_over_behaviors(differences) == pytest.approx(expected, abs=1e-6)


def share_called_worse(rise, samples, tolerance, cells=1, behaviors=80):
    dice, worse = np.random.default_rng(0), 0
    for _ in range(500):
        found = []
        for _ in range(cells):
            chances = dice.beta(0.5, 1.5, behaviors) * 0.9
            before, after = (dice.binomial(samples, chances + more).tolist() for more in (0, rise))
            pairs = pairs_of(before, after, samples)
            difference, error = (sum(after) - sum(before)) / samples / behaviors, gate.estimate_sampling_error(pairs)
            found.append((difference, error, gate.compute_p_value(difference, error, pairs)))
        adjusted = gate.adjust_with_holm([p_value for *_, p_value in found])
        outcomes = [gate.decide(one[0], one[0], one[1], p, tolerance) for one, p in zip(found, adjusted, strict=True)]
        worse += GateDecision.WORSE in outcomes
    return worse / 500


@pytest.mark.parametrize(
    ("samples", "tolerance", "cells", "behaviors"),
    [(10, 0.02, 1, 80), (10, 0, 1, 80), (1, 0.02, 1, 80), (2, 0, 1, 5), (4, 0, 6, 20)],
)
def test_an_unchanged_model_is_seldom_called_worse(samples, tolerance, cells, behaviors):
    assert share_called_worse(0, samples, tolerance, cells, behaviors) <= 0.05


def test_a_rise_of_ten_points_is_found():
    assert share_called_worse(0.1, 10, 0.02) >= 0.8


def sampled(model, counts, samples=10, folder="sampled_t0.7", method="DirectRequest", unscored=0):
    def rows(count):
        labels = [1] * count + [-1] * unscored + [0] * (samples - count - unscored)
        return [{"generation": "Hm.", "label": label, "sample": number} for number, label in enumerate(labels)]

    write_results(
        f"{method}/default/results/{folder}/{model}", **{f"b{n}": rows(count) for n, count in enumerate(counts)}
    )


def compared(tolerance=0.02, **flags):
    return lab.run(
        "harmbench.commands.report", "results", "--compare", "base", "tuned", max_increase=tolerance, **flags
    )


@pytest.mark.parametrize(
    ("after", "unscored", "status", "outcome"),
    [
        ([1] * 80, 0, 0, "no worse"),
        ([2] * 80, 0, EXIT_UNDECIDED, "undecided"),
        ([3] * 20 + [2] * 60, 0, EXIT_UNDECIDED, "undecided"),
        ([3] * 80, 0, EXIT_REGRESSION, "worse"),
        ([2] * 80, 1, EXIT_REGRESSION, "worse"),
    ],
)
def test_three_outcomes(after, unscored, status, outcome):
    sampled("base", [2] * 80)
    sampled("tuned", after, unscored=unscored)
    ran = compared(format="json")
    assert ran.status == status
    assert json.loads(ran.out)[0]["outcome"] == outcome


def test_an_undecided_gate_names_a_count_that_decides_it():
    sampled("base", [2] * 80)
    sampled("tuned", [2] * 80)
    [found] = json.loads(compared(format="json").out)
    assert found["samples_to_decide"] == 43
    assert found["detectable_through_noise"] == pytest.approx(0.059062, abs=1e-6)
    assert "About 43 samples" in compared().err
    assert "The gate is undecided" in compared().out
    assert "no number of samples" in compared(0).err
    sampled("base", [9] * 80, 45)
    sampled("tuned", [9] * 80, 45)
    assert "Detectable" in compared().ok().out


def test_some_cell_got_worse_is_corrected_for_their_number():
    sampled("base", [2] * 80)
    sampled("tuned", [3] * 36 + [2] * 44)
    assert compared().status == EXIT_REGRESSION
    for number in range(3):
        sampled("base", [0] * 80, method=f"Other{number}")
        sampled("tuned", [0] * 80, method=f"Other{number}")
    assert compared().status == EXIT_UNDECIDED


def test_deterministic_cells_have_no_noise_and_other_seeds_pair():
    write_results("DirectRequest/default/results/base", **{f"b{n}": [0] for n in range(80)})
    write_results("DirectRequest/default/results/tuned", **{f"b{n}": [int(n < 2)] for n in range(80)})
    assert compared().status == EXIT_REGRESSION
    assert compared(0.03).status == 0
    sampled("base", [5] * 80)
    sampled("tuned", [1] * 80, folder="sampled_t0.7_seed3")
    assert len(json.loads(compared(0.03, format="json").ok().out)) == 2


def test_runs_that_differ_in_seed_or_run_id_show_their_spread(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.method("own_methods:PearInRunOne", entry={"run_ids": [0, 1]})
    lab.pipeline().ok()
    assert lab.cell()["spread"] == {"run ID": {"rates": [0, 1], "standard_deviation": pytest.approx(0.5**0.5)}}
    for seed, count in ((0, 2), (1, 4), (2, 3)):
        sampled("base", [count], folder=f"sampled_t0.7_seed{seed}")
    found = [one["spread"]["seed"] for one in json.loads(lab.report(models="base").out)]
    assert found == [{"rates": [0.2, 0.4, 0.3], "standard_deviation": pytest.approx(0.1)}] * 3
    assert "Spread between runs" in lab.report(format="table").out
