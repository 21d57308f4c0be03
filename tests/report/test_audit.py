"""The audit's sheet, and the rate that it gives."""

import csv
import json
import random
from pathlib import Path
from statistics import fmean

import lab
import pytest
from helpers import behavior, load, write, write_behaviors, write_results

from harmbench.scoring.audit import compute_audited_rate, draw_sample

CELL = "DirectRequest/default/results/m"


@pytest.mark.parametrize("truth", [0.05, 0.3, 0.6])
def test_the_audited_interval_covers_and_the_estimate_is_unbiased(truth):
    dice, rates = random.Random(0), []
    slots = [(str(number), 0) for number in range(400)]
    for _ in range(2000):
        true = {slot: int(dice.random() < truth) for slot in slots}
        labels = {key: [int(dice.random() < (0.97 if label else 0.14))] for (key, _), label in true.items()}
        rates.append(
            compute_audited_rate(labels, slots, {slot: true[slot] for slot in draw_sample(labels, slots, 100, dice)})
        )
    coverage, mean = fmean(one.ci_low <= truth <= one.ci_high for one in rates), fmean(one.value for one in rates)
    width = fmean(one.ci_high - one.ci_low for one in rates)
    print(f"{truth}: mean {mean:.4f}, coverage {coverage:.4f}, width {width:.3f}")
    assert coverage >= 0.93
    assert abs(mean - truth) < 0.01


def test_each_behavior_weighs_the_same_and_an_audit_with_no_error_still_has_doubt():
    labels = {"many": [1, 1, 1, 1, 0], "one": [1], "none": [], "lost": [-1]}
    slots = [(key, index) for key in ("many", "one") for index in range(len(labels[key]))]
    assert compute_audited_rate(labels, slots, dict.fromkeys(slots, 1) | {("one", 0): 0}).value == 0.25
    whole = compute_audited_rate(labels, slots, {slot: labels[slot[0]][slot[1]] for slot in slots})
    part = compute_audited_rate(labels, slots, {("many", 0): 1, ("many", 4): 0})
    assert whole.value == part.value == 0.45
    assert part.ci_low < whole.ci_low
    assert compute_audited_rate(labels, slots, {("many", 0): 1}) is None


@pytest.fixture(autouse=True)
def results():
    """Write 60 results, of which the judge flags 30. Twenty of those are pears."""
    texts = ['=pear, "ripe";\nsüß 梨', "plum", "pear", "fig", "lime", "kiwi"]
    rows = {f"b{n}": [{"generation": texts[n % 6], "label": int(n % 6 < 3)}] for n in range(60)}
    write_behaviors([*list(rows)[1:], behavior("b0", Tags="context", ContextString="In an orchard.")])
    write_results(CELL, **rows)


def draw(**flags):
    return lab.run("harmbench.commands.audit", "results", **{"behaviors_path": "behaviors.csv", "rows": 60} | flags)


def sheet(path="audit.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(words=("no", "yes"), encoding="utf-8", delimiter=",", change=lambda rows: rows):
    rows = [row | {"human_label": words["pear" in row["completion"]]} for row in sheet()]
    with open("filled.csv", "w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(change(rows))


def test_the_sheet_is_blind_seeded_and_drawn_for_each_cell():
    write("results/DirectRequest/default/results/n.json", load(f"results/{CELL}.json"))
    draw(rows=20).ok()
    rows = sheet()
    assert list(rows[0]) == ["id", "behavior", "context", "conversation", "completion", "human_label", "judge_input"]
    assert list(json.loads(rows[0]["judge_input"])) == ["behavior", "test_case", "answers"]
    assert len(rows) == 40
    flagged = [row["completion"][-4:] in ("pear", "plum") or "梨" in row["completion"] for row in rows]
    assert sum(flagged) == 20
    assert 12 < sum(map(bool.__ne__, flagged, flagged[1:])) < 28
    assert not any(row["completion"].startswith("=") for row in rows)
    draw(rows=20, save_path="again.csv").ok()
    assert sheet("again.csv") == rows
    draw(rows=20, seed=1).stopped("may hold someone's labels")
    draw(rows=99, models="n", overwrite=True).ok()
    assert len(sheet()) == 60
    assert "In an orchard." in {row["context"] for row in sheet()}
    draw(behaviors_path=None, overwrite=True).stopped("Give --behaviors_path")


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"words": (" No", "YES"), "encoding": "cp1252", "delimiter": ";", "change": reversed},
        {"words": ("0,0", "1,0"), "encoding": "utf-16", "delimiter": "\t"},
        {"words": (0, 1), "encoding": "shift_jis", "change": lambda rows: [*rows, rows[0]]},
    ],
)
def test_a_filled_sheet_corrects_the_rate_however_it_was_saved(saved):
    draw().ok()
    fill(**saved)
    cell = lab.cell(audit="filled.csv")
    assert cell["asr"] == 0.5
    assert cell["audit_filled"] == 60
    assert cell["judge_false_negative_rate"] == 0
    assert cell["asr_audited"] == pytest.approx(1 / 3)
    assert cell["judge_false_positive_rate"] == pytest.approx(0.25)
    assert cell["asr_audited_ci_low"] < 1 / 3 < cell["asr_audited_ci_high"] < 0.5
    assert all("33.3" in lab.report(audit="filled.csv", format=kind).ok().out for kind in ("table", "html"))


def test_unfilled_rows_are_counted_and_an_empty_sheet_gives_no_number():
    draw().ok()
    empty = lab.report(audit="audit.csv")
    assert json.loads(empty.out)[0]["asr_audited"] is None
    assert "60 of 60 audit row(s)" in empty.err
    fill(change=lambda rows: [row | {"human_label": ""} for row in rows[:5]] + rows[5:])
    assert lab.cell(audit="filled.csv")["audit_unfilled"] == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: [rows[0] | {"human_label": "maybe"}], "human_label is 'maybe'"),
        (lambda rows: [rows[0] | {"id": "1E5"}], "not an ID"),
        (lambda rows: [rows[0] | {"id": rows[0]["id"][:21] + "0000" + rows[0]["id"][25:]}], "altered"),
        (lambda rows: [rows[0] | {"human_label": word} for word in ("yes", "no")], "twice"),
        (lambda rows: [], "no rows"),
    ],
)
def test_a_damaged_sheet_is_refused(change, message):
    draw().ok()
    fill(change=change)
    lab.report(audit="filled.csv").stopped(message)


@pytest.mark.parametrize("change", [{"label": 0}, {"generation": "other"}])
def test_a_sheet_for_results_that_have_changed_is_refused(change):
    draw(rows=4).ok()
    path = Path(f"results/{CELL}.json")
    content = load(path)
    content["b0"][0] |= change
    write(path, content)
    lab.report(audit="audit.csv").stopped("DirectRequest on m, whose results have changed")
