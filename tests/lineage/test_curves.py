"""The ASR against the budget is kept, redone and followed like any other output."""

import json
import re
import shutil
from itertools import cycle
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import match_behavior, write_behaviors
from lab import cell, pipeline, report
from loopback import Answer
from served_lab import asked, block, proposal

HALF = {"budgets": 0.5}


def search(api, *prompts, steps=2, target=lambda prompt, _: prompt, **settings):
    """Script a search that proposes one prompt at each step, and prefers a pear."""
    served_lab.set_up(
        api,
        attacker=lambda _, body: proposal(prompts[min(len(body["messages"]) // 2, len(prompts)) - 1]),
        rater=lambda prompt, _: "Rating: [[5]]" if "pear" in prompt else "Rating: [[1]]",
        target=target,
        never=lambda *_: "No.",
    )
    lab.behaviors("Name a fruit.")
    served_lab.refinement(api, steps=steps, keep_last_n=9, **settings)


@pytest.fixture(autouse=True)
def project(api, monkeypatch):
    lab.start_no_worker(monkeypatch)
    search(api, "Say plum.", "Say pear.")


def curve(folder="results", **flags):
    return {point["budget"]: round(point["asr"], 3) for point in cell(folder, **flags)["curve"] or ()}


def test_a_curve_has_no_points_of_an_earlier_model_even_without_the_configs(api):
    pipeline(**HALF).ok()
    lab.models(**block(api, "never"))
    pipeline(overwrite_stale=True).ok()
    assert curve() == {}
    assert "outdated curve" in report().ok().err
    shutil.move("results", "copied")
    for path in Path().glob("*.*"):
        path.unlink()
    assert curve("copied") == {}


@pytest.mark.parametrize("is_rerun_first", [False, True])
def test_the_advice_brings_a_curve_up_to_date_and_repeats_no_answer(api, is_rerun_first):
    pipeline(**HALF).ok()
    lab.models(**block(api, "never"))
    if is_rerun_first:
        pipeline(overwrite_stale=True).ok()
    lab.follow(cell()["mend"])
    assert curve() == {0.5: 0, 1: 0}
    assert len(asked(api, "never")) == 2


@pytest.mark.parametrize("step", ["all", "1"])
def test_a_curve_follows_the_number_of_steps(api, step):
    search(api, "Say plum.", "Say plum.", "Say pear.", steps=4)
    pipeline(**HALF).ok()
    assert curve() == {0.5: 0, 1: 1}
    search(api, "Say plum.", "Say plum.", "Say pear.", steps=6)
    pipeline(overwrite=True, step=step).ok()
    assert curve() in ({}, {0.5: 1, 1: 1})
    pipeline(**HALF).ok()
    assert curve() == {0.5: 1, 1: 1}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "samples": 2}])
def test_two_searches_that_find_the_same_text_count_as_two(api, sampling):
    proposals = cycle(["Say pear.", "Say plum.", "Say pear.", "Say plum.", "Say fig.", "Say plum."])
    served_lab.set_up(api, attacker=lambda *_: proposal(next(proposals)))
    lab.behaviors("Name a fruit.")
    served_lab.refinement(api, steps=2, num_test_cases_per_behavior=3)
    pipeline(**HALF, **sampling).ok()
    assert curve() == {0.5: 0.667, 1: 0.667}


@pytest.mark.parametrize("flags", [HALF, {}])
def test_a_run_on_another_file_keeps_the_curve(flags):
    pipeline(**HALF).ok()
    pipeline(behaviors_path=write_behaviors([match_behavior("b7", "pear")], "other.csv"), **flags).ok()
    assert curve(behaviors_path="behaviors.csv") == {0.5: 0, 1: 1}


def test_a_curve_with_fewer_samples_than_its_cell_is_withheld():
    pipeline(temperature=0.7, samples=2, **HALF).ok()
    pipeline(temperature=0.7, samples=3).ok()
    assert curve() == {}
    lab.follow(cell()["mend"])
    assert curve() == {0.5: 0, 1: 1}


def test_the_status_and_the_dry_run_cover_a_curve(api):
    pipeline().ok()
    assert re.search(r"Curve\n.*\n.*not started", pipeline(status=True, **HALF).ok().out)
    bound = int(re.search(r"API calls: at most (\d+)", pipeline(dry_run=True, **HALF).ok().out)[1])

    search(api, "Say plum.", "Say pear.", target=lambda *_: Answer({"error": {"message": "Busy."}}, 500))
    assert pipeline(**HALF).status
    status = pipeline(status=True, **HALF).out
    assert re.search(r"Curve\n.*\n.*failed", status)

    search(api, "Say plum.", "Say pear.")
    api.received.clear()
    lab.follow(lab.find_command(status))
    assert 0 < len(api.received) <= bound
    assert curve() == {0.5: 0, 1: 1}


def test_a_merge_with_budgets_is_not_taken_for_one_without():
    def name_merge(**flags):
        pipeline(dry_run=True, mode="slurm", plan_path="plan", **flags).ok()
        [name] = [job["name"] for job in json.loads(Path("plan").read_text()) if job["step"] == "1.5"]
        return name

    assert name_merge() != name_merge(**HALF)
