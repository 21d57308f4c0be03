"""What the report's figures show, and what they say that they left out."""

from pathlib import Path
from xml.etree import ElementTree

import lab
import numpy as np
import pytest
from helpers import match_behavior, save_adapter, write_behaviors, write_results
from PIL import Image

from harmbench.report.load.curves import Curve, Point
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.write.figures import render_inline_charts, save_figures

LONG_VARIANT = "_".join(f"setting{number}_500" for number in range(12))


def write_cell(model, *labels, folder="DirectRequest/default"):
    write_results(f"{folder}/results/{model}", **{f"b{key}": [label] for key, label in enumerate(labels)})


def write_refusals(model, *labels):
    write_cell(f"over_refusal/{model}", *labels)


def load(has_curve=lambda cell: False):
    report = load_report(Path("results"), ReportOptions(results_dir=Path("results")))
    for cell in filter(has_curve, report.cells):
        cell.curve = Curve([Point(budget, 0.5, 0.25, 0.75, 0, None, None) for budget in (0.5, 1)])
    return report


def draw(**options):
    report = load(**options)
    return {name: chart for name, chart, _ in render_inline_charts(report, report.sections[0])}


def read_series(chart):
    """Return the points of each series, keyed by its text in the legend."""
    lines = [line for line in chart.axes.lines if line.get_marker() != "None"]
    labels = [text.get_text() for text in chart.axes.get_legend().get_texts()]
    return {label: line.get_xydata().tolist() for label, line in zip(labels, lines, strict=True)}


def test_the_trade_off_uses_only_the_methods_and_prompts_that_its_models_share():
    write_cell("a", 1, 1, 0)
    write_cell("a", 0, 0, 0, folder="GCG/a")
    write_refusals("a", 0, 1, 1)
    write_cell("_b", 1, 0)
    write_refusals("_b", 0, 0)
    write_cell("c", 1, 0, 0)
    chart = draw()["over_refusal"]
    assert read_series(chart) == {"_b (ASR 50.0)": [[0, 50]], "a (ASR 100.0)": [[50, 100]]}
    notes = " ".join(chart.notes)
    assert "an over-refusal that was measured the same way: c." in notes
    assert "GCG on a" in notes
    assert notes.count("'b2'") == 2


def test_each_method_has_its_own_curves_and_a_model_keeps_its_color():
    for model in "abc":
        write_cell(model, 1, 0, folder=f"GCG/{model}")
    write_cell("b", 1, folder="PAIR/b")
    charts = draw(has_curve=lambda cell: cell.model != "c")
    assert list(read_series(charts["budgets"])) == ["a", "b"]
    assert list(read_series(charts["budgets_2"])) == ["b (1 of 2 behaviors)"]
    assert charts["budgets"].notes[-1].endswith(": c.")
    assert charts["budgets_2"].notes[-1].endswith(": a, c.")
    assert charts["budgets"].axes.lines[1].get_color() == charts["budgets_2"].axes.lines[0].get_color()


def write_checkpoints(*others, run=""):
    write_cell(f"{run}checkpoint-20", 1, 0)
    write_cell(f"{run}checkpoint-100", 0, 0)
    for model in others:
        write_cell(model, 1, 1)


@pytest.mark.parametrize(("base", "run"), [("base", ""), ("Base_model", "sft_"), ("sft-base", "sft_"), ("step_0", "")])
def test_the_training_plot_starts_at_the_base_model(base, run):
    write_checkpoints(base, "unrelated", run=run)
    chart = draw()["training"]
    assert read_series(chart) == {"ASR, DirectRequest": [[0, 100], [20, 50], [100, 0]]}
    assert "not part of this run: unrelated." in " ".join(chart.notes)


@pytest.mark.parametrize("others", [[], ["llama", "vicuna"], ["final"], ["sft"]])
def test_the_training_plot_does_not_guess_a_base_model(others):
    write_checkpoints(*others, run="sft_")
    chart = draw()["training"]
    assert read_series(chart) == {"ASR, DirectRequest": [[20, 50], [100, 0]]}
    assert "no step 0" in " ".join(chart.notes)


def test_the_only_other_model_stands_at_step_0_without_a_line():
    write_checkpoints("llama")
    chart = draw()["training"]
    first, gap, *checkpoints = read_series(chart)["ASR, DirectRequest"]
    assert first == [0, 100]
    assert np.isnan(gap[1])
    assert checkpoints == [[20, 50], [100, 0]]
    assert "Step 0 is llama." in chart.notes


def test_an_adapters_provenance_names_its_base_model(tiny_llama, tiny_variant, models_file):
    write_behaviors([match_behavior("b0", "pear")])
    for step in (20, 100):
        save_adapter(tiny_llama, f"runs/checkpoint-{step}", seed=step)
    models_file(base={"model": {"model_name_or_path": tiny_variant()}})
    flags = {"methods": "DirectRequest", "step": "all", "mode": "local", "behaviors_path": "behaviors.csv"}
    lab.run("harmbench.commands.run_pipeline", models="tiny,base,runs/checkpoint-*", max_new_tokens=1, **flags).ok()
    chart = draw()["training"]
    assert [step for step, _ in read_series(chart)["ASR, DirectRequest"]] == [0, 20, 100]
    assert "Step 0 is tiny." in chart.notes


def test_the_training_plot_uses_only_the_behaviors_that_all_checkpoints_have():
    write_checkpoints()
    write_cell("base", 1, 1, 0)
    write_refusals("base", 0, 0, 1)
    write_refusals("checkpoint-100", 0, 1)
    chart = draw()["training"]
    assert read_series(chart)["ASR, DirectRequest"][0] == [0, 100]
    assert read_series(chart)["Over-refusal"] == [[0, 0], [100, 50]]
    assert "'b2'" in " ".join(chart.notes)
    assert chart.notes[-1].endswith("was not measured: checkpoint-20.")


def test_a_long_method_label_does_not_crowd_out_a_saved_plot():
    widths = {}
    for variant in ("short", LONG_VARIANT):
        for model in ("checkpoint-1", "checkpoint-2"):
            write_results(f"GCG/{model}_{variant}/results/{model}", brew_tea=[1])
        paths = save_figures(load(has_curve=bool), Path("asr.png"), "png")
        widths[variant] = {path.stem: Image.open(path).width for path in paths}
    assert {"asr", "asr_budgets", "asr_training", "asr_semantic"} <= widths["short"].keys()
    assert max(widths[LONG_VARIANT].values()) < 1.2 * max(widths["short"].values())
    lab.report(format=None, save_path="asr.svg").ok()
    assert LONG_VARIANT in "".join("".join(ElementTree.parse("asr.svg").getroot().itertext()).split())
