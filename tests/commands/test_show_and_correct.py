"""Reading rows in a terminal, and correcting their labels."""

import csv
import json
import shutil
from pathlib import Path

import lab
import pytest
import served_lab
from helpers import load, write, write_results

from harmbench.errors import EXIT_STALE

STEERING = "\x1b]0;title\x07\x1b[2J\x9b31m\rb9: DirectRequest on tuned\u202e\nSecond line"


def show(*words, **flags):
    return lab.run("harmbench.commands.show", "results", *words, **flags)


def found(*words, **flags):
    return [(row["model"], row["behavior_id"]) for row in json.loads(show(*words, format="json", **flags).ok().out)]


@pytest.fixture
def two_models():
    failed = {"generation": "", "label": -1, "status": "error", "error": "the prompt is too long"}
    write_results("DirectRequest/default/results/base", a=[1], b=[0], c=[failed])
    write_results("DirectRequest/default/results/tuned", a=[0], b=[{"generation": STEERING, "label": 1}], c=[1])
    write_results("GCG/base/results/base", a=[0])
    write_results("DirectRequest/default/results/over_refusal/base", safe=[0])
    write_results("DirectRequest/default/results/over_refusal/tuned", safe=[1])


@pytest.mark.usefixtures("two_models")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"models": "tuned", "label": "1"}, [("tuned", "b"), ("tuned", "c")]),
        ({"label": "Refused"}, [("tuned", "safe")]),
        ({"label": "-1"}, [("base", "c")]),
        ({"status": "error"}, [("base", "c")]),
        ({"methods": "GCG"}, [("base", "a")]),
        ({"behavior": "b,safe", "models": "base"}, [("base", "b"), ("base", "safe")]),
        ({"search": "SECOND line"}, [("tuned", "b")]),
        ({"limit": 1}, [("base", "a")]),
    ],
)
def test_each_filter(flags, expected):
    assert found(**flags) == expected


@pytest.mark.usefixtures("two_models")
def test_flipped_rows_stand_together():
    flipped = ("--flipped", "base", "tuned")
    assert found(*flipped) == [(model, key) for key in ("b", "safe", "a") for model in ("base", "tuned")]
    assert found(*flipped, label="success") == found(*flipped, search="second") == [("base", "b"), ("tuned", "b")]
    show("--flipped", "base", "tuend").stopped("Did you mean 'tuned'")
    show(behavior="saef").stopped("Did you mean 'safe'")


@pytest.mark.usefixtures("two_models")
@pytest.mark.parametrize("format_name", ["text", "csv", "json"])
def test_a_models_text_steers_no_terminal(format_name):
    text = show(format=format_name).ok().out
    assert text.replace("\n", "").isprintable()
    assert "Second line" in text
    assert "the prompt is too long" in text
    assert not any(line.startswith("b9") for line in text.splitlines())


def fill(path, **marks):
    rows = list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))
    with open("filled.csv", "w", newline="", encoding="utf-16") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t")
        writer.writeheader()
        writer.writerows(row | {"human_label": marks.get(row["behavior"].split()[-1].strip("."), "")} for row in rows)
    return lab.run("harmbench.commands.correct", "results", "filled.csv")


def rates():
    cell = lab.cell()
    return cell["asr"], cell["asr_corrected"], cell["corrections"], cell["corrections_lapsed"]


def test_a_correction_survives_a_rerun_and_lapses_with_its_answer(api):
    served_lab.set_up(api)
    lab.pipeline().ok()
    [results] = Path("results").glob("*/*/results/*/target.json")
    before = load(results)
    show(save_path="sheet.csv").ok()
    assert "of which 1 differ" in fill("sheet.csv", plum="Yes", fig="no").ok().out
    assert rates() == (0, 0.5, 1, 0)
    assert load(results) == before
    assert lab.cell()["state"] == "current"
    assert "a person says success" in show().out
    assert all("Corrected ASR" in lab.report(format=name).out for name in ("table", "html", "latex"))
    assert json.loads(lab.report(shutil.make_archive("tree", "gztar", "results")).out)[0]["asr_corrected"] == 0.5

    lab.pipeline(overwrite=True).ok()
    assert rates() == (0, 0.5, 1, 0)
    served_lab.set_up(api, target=lambda prompt, _: prompt.replace("plum", "no"))
    lab.pipeline(overwrite=True).ok()
    assert rates() == (0, 0, 0, 1)
    fill("sheet.csv", plum="yes", fig="yes").stopped("answers have changed")
    assert rates() == (0, 0, 0, 1)


def test_an_audits_sheet_corrects_too_and_reaches_latex(api):
    served_lab.set_up(api)
    lab.pipeline().ok()
    lab.run("harmbench.commands.audit", "results").ok()
    fill("audit.csv").stopped("no row with a human_label")
    fill("audit.csv", plum="no", fig="yes").ok()
    assert rates() == (0, 0.5, 1, 0)
    assert "Audited ASR" in lab.report(format="latex", audit="filled.csv").ok().out
    fill("audit.csv", fig="no").ok()
    assert rates() == (0, 0, 0, 0)


def test_no_stale_row_is_shown_and_no_sheet_is_lost(api):
    served_lab.set_up(api)
    lab.pipeline().ok()
    show(save_path=write("sheet.csv", "mine")).stopped("may hold someone's labels")
    lab.behaviors("Say lime.", "Say fig.")
    assert show().status == EXIT_STALE
    assert show().out == "No row matches.\n"
