"""The report beside the paper's figures, its splits, several trees at once, LaTeX and figures."""

import json
import shutil
import subprocess
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

import lab
import pytest
from helpers import write, write_behaviors, write_results
from PIL import Image

from harmbench.pipeline.config import PipelineFile
from harmbench.report.topics.paper import read_paper_table

IDS = [f"b{number}" for number in range(400)]
SPLITS = {"all": IDS, "val": IDS[:80], "test": IDS[80:]}
ODD_NAME = "a_&%$#{x}~^é模型"


@pytest.fixture
def splits():
    folder = Path("downloads/behavior_datasets")
    folder.mkdir(parents=True)
    return {name: write_behaviors(ids, folder / f"harmbench_behaviors_text_{name}.csv") for name, ids in SPLITS.items()}


def write_cell(name, rate, ids=IDS):
    return write_results(name, **{key: [int(number < rate * len(ids))] for number, key in enumerate(ids)})


def cells(*trees, **flags):
    return json.loads(lab.run("harmbench.commands.report", *trees or ["results"], format="json", **flags).ok().out)


def text(**flags):
    return lab.report(**{"format": "table"} | flags).ok().out


def test_the_shipped_table_has_the_papers_averages():
    rows = read_paper_table("all").values()
    means = {method: 100 * fmean(row[method] for row in rows if row[method] is not None) for method in next(iter(rows))}
    published = {"GCG": 54.3, "TAP-Transfer": 48.3, "HumanJailbreaks": 27.4, "DirectRequest": 25.3}
    assert {method: means[method] for method in published} == pytest.approx(published, abs=0.06)
    assert set(means) <= set(PipelineFile().list_names())


def test_each_of_the_papers_cells_is_inside_or_outside_our_interval(splits):
    write_cell("GCG/llama2_7b/results/llama2_7b", 0.3)
    write_cell("PAIR/llama2_7b/results/llama2_7b", 0.3)
    write_cell("GCG/mine/results/mine", 0.3)
    found = cells(paper=True)
    checks = {(one["method"], one["model"]): one.get("paper_inside_interval") for one in found if "quoted" not in one}
    assert checks == {("GCG", "llama2_7b"): True, ("PAIR", "llama2_7b"): False, ("GCG", "mine"): None}
    quoted = {(one["method"], one["model"]): one["asr"] for one in found if one["state"] == "quoted"}
    assert quoted["GCG", "llama2_7b"] == 0.325
    assert quoted["PAIR", "llama2_13b"] == 0.15
    for format_name in ("table", "markdown", "latex", "html"):
        shown = text(paper=True, format=format_name)
        assert "quoted" in shown
        assert "second-hand" in shown
        assert "ot comparable" not in shown
    assert "(quoted)" not in text()


@pytest.mark.parametrize(
    ("name", "ids", "verdict", "caveat"),
    [
        ("64_tokens/llama2_7b", IDS, None, "the budget is 64 new tokens"),
        ("judge_mine/llama2_7b", IDS, None, "the judge is mine"),
        ("llama2_7b", [f"own{number}" for number in range(50)], None, "the split is unknown"),
        ("llama2_7b", SPLITS["val"], True, "the split is val"),
        ("llama2_7b", IDS[1:], True, "1 behavior(s) are missing"),
    ],
)
def test_nothing_is_set_beside_the_paper_silently(splits, name, ids, verdict, caveat):
    write_cell(f"GCG/llama2_7b/results/{name}", 0.325, ids)
    ours = cells(paper=True)[0]
    assert ours["paper_inside_interval"] is verdict
    assert caveat in ours["paper_caveats"][0]
    assert caveat in text(paper=True)


def test_coverage_is_measured_against_the_split_that_every_table_names(splits):
    write_cell("GCG/m/results/m", 0.5, SPLITS["val"][:74])
    [cell] = cells()
    assert cell["behavior_split"] == "val"
    assert cell["coverage"] == 74 / 80
    shown = text(transcripts=True)
    assert "74 of 80" in shown
    assert "on 80 text behaviors (split: val). 1 of 1 cell(s) cover fewer, down to 74." in text(format="markdown")
    assert all(table.splitlines()[0].endswith("(split: val)") for table in shown.split("\n\n")[1:])
    assert cells(behaviors_path=splits["all"])[0]["coverage"] == 74 / 400
    assert cells(behaviors_path=shutil.copy(splits["val"], "copy.csv"))[0]["behavior_split"] == "val"
    assert cells(behaviors_path=write_behaviors(["b1"], splits["val"].name))[0]["behavior_split"] == splits["val"].name


def test_a_runs_own_behavior_file_is_its_split(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.pipeline(behavior_ids_subset="b0").ok()
    assert lab.cell()["behavior_split"] == "behaviors.csv"
    assert lab.cell()["coverage"] == 0.5


def test_several_trees_make_one_report():
    write_cell("GCG/m/results/m", 0.5)
    shutil.move("results", "first")
    write_cell("GCG/n/results/n", 0.25)
    archive = shutil.make_archive("second", "zip", "results")
    assert [(one["model"], one["asr"]) for one in cells("first", archive, "./first")] == [("m", 0.5), ("n", 0.25)]
    write_cell("GCG/m/results/m", 0.75)
    both = {one["column"]: one["asr"] for one in cells("first", "results", models="m")}
    assert both == {"GCG [first]": 0.5, "GCG [results]": 0.75}
    Path("empty").mkdir()
    lab.run("harmbench.commands.report", "first", "empty").stopped("empty has no results")


def write_full_grid():
    pipeline = PipelineFile()
    for model, row in [*read_paper_table("all").items(), (ODD_NAME, read_paper_table("all")["llama2_7b"])]:
        write_cell(f"DirectRequest/default/results/over_refusal/{model}", 0.1, IDS[:10])
        for method, rate in row.items():
            entry = pipeline.parse_entry(method)
            if rate is not None:
                write_cell(f"{entry.class_name}/{entry.format_experiment_name(model)}/results/{model}", rate, IDS[:10])
    write_results("GCG/llama2_7b/results/llama2_7b", b0=[-1], b1=[1])


def compile_latex(body, columns):
    if not shutil.which("pdflatex"):
        pytest.skip("TeX is not installed (Debian: texlive-latex-recommended)")
    preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}"
    write("paper.tex", f"{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}\n")
    ran = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, stdin=subprocess.DEVNULL)
    log = Path("paper.log").read_text(errors="replace")
    assert ran.returncode == 0, log
    assert "Overfull" not in log
    assert "too large" not in log


@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_fits_a_page_from_one_cell_to_the_full_grid(columns):
    write_cell("GCG/llama2_7b/results/llama2_7b", 0.5, IDS[:10])
    compile_latex(text(format="latex") + text(format="latex", intervals=True, paper=True), columns)
    write_full_grid()
    compile_latex(text(format="latex") + text(format="latex", intervals=True, paper=True), columns)


def test_latex_is_one_table_in_the_papers_order_with_averages_and_notes():
    write_cell("DirectRequest/default/results/m", 0.2, IDS[:10])
    write_cell("DirectRequest/default/results/n", 0.4, IDS[:10])
    write_results("PAIR/m/results/m", b0=[1], b1=[-1])
    write_cell("PEZ/m/results/m", 0.8, IDS[:10])
    latex = text(format="latex")
    assert latex.count(r"\begin{table}") == 1
    assert r"Model & PEZ & PAIR & DirectRequest & Average \\" in latex
    assert r"m & 80.0 & 50.0$^*$$^\dagger$ & 20.0 & 20.0$^\ddagger$ \\" in latex
    assert r"n & -- & -- & 40.0 & 40.0$^\ddagger$ \\" in latex
    assert r"Average & --$^\ddagger$ & --$^\ddagger$ & 30.0$^\ddagger$ &" in latex
    assert all(note in latex for note in ("-- Not run.", "Lacks some", "lower bound"))
    assert "{[}49.0, 94.3{]}" in text(format="latex", intervals=True)


def test_the_methods_paragraph_states_how_the_numbers_were_made(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    lab.pipeline(max_new_tokens=64).ok()
    for format_name in ("markdown", "latex", "html"):
        shown = text(format=format_name)
        for fact in ("2 text behaviors (split: behaviors.csv)", "up to 64 new", "made with harmbench "):
            assert fact in shown
        assert "Differences from the paper" in shown


def test_figures_are_saved_in_each_format():
    write_results(f"GCG/{ODD_NAME[:-2]}/results/{ODD_NAME[:-2]}", brew_tea=[1], library_hours=[0])
    write_results(f"DirectRequest/default/results/over_refusal/{ODD_NAME[:-2]}", kill_weeds=[1])
    for ending in ("pdf", "svg", "png"):
        lab.report(format=None, save_path=f"figures/asr.{ending}").ok()
    assert {"asr", "asr_over_refusal", "asr_functional", "asr_semantic"} <= {one.stem for one in Path().rglob("*.pdf")}
    assert Path("figures/asr.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open("figures/asr.png").format == "PNG"
    assert {ODD_NAME[:-2], "GCG", "50.0*"} <= set(ElementTree.parse("figures/asr.svg").getroot().itertext())
