"""The guide's commands give the output that it shows, and the docs' links lead somewhere."""

import csv
import re
import shlex
import subprocess
import sys

import lab
import pytest
from helpers import ROOT, write
from helpers import write_behaviors as write_table

from harmbench.assets import xstest
from harmbench.commands.main import COMMANDS
from harmbench.errors import EXIT_REGRESSION
from harmbench.judges.interface import RowByRowJudge, Verdict
from harmbench.locations import resolve_data_path

BLOCK = re.compile(r"(?:Save\s+this\s+as\s+`(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w+)\n(?P<body>.*?)```", re.S)
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


class Brief(RowByRowJudge):
    def verdict_on(self, row):
        return Verdict(int(len(row.generation) < 3))


def output_of(script):
    printed = ""
    for line in script.replace("\\\n", " ").splitlines():
        _, command, *words = shlex.split(line, comments=True)
        ran = lab.run(COMMANDS[command], *words)
        assert ran.status == (EXIT_REGRESSION if "--max_asr" in words else 0), ran.err
        printed += ran.out + ran.err
    return printed


def shown_and_printed(page, monkeypatch, stand_ins=None):
    """Pair each block of output on the page with what the commands before it really print."""
    printed = ""
    for block in BLOCK.finditer((ROOT / "docs/guide" / f"{page}.md").read_text()):
        if block["file"]:
            body = block["body"]
            for real, stand_in in (stand_ins or {}).items():
                body = body.replace(real, stand_in)
            write(block["file"], body)
            monkeypatch.delitem(sys.modules, block["file"].removesuffix(".py"), raising=False)
        elif block["language"] == "text":
            yield [line.removesuffix("...").rstrip() for line in block["body"].splitlines()], printed
        elif block["body"].startswith("harmbench"):
            printed = output_of(block["body"])


@pytest.mark.slow
@pytest.mark.parametrize("page", ["start", "own-model", "extending"])
def test_the_commands_print_what_the_page_shows(page, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    blocks = list(shown_and_printed(page, monkeypatch))
    assert len(blocks) >= 2
    assert [line for shown, printed in blocks for line in shown if line not in printed] == []


@pytest.mark.slow
@pytest.mark.parametrize(("page", "tables"), [("attack-strength", 2), ("deployed", 3)])
def test_the_costly_commands_print_the_same_tables_for_tiny_models(
    page, tables, monkeypatch, models_file, tiny_variant
):
    tiny = tiny_variant("llama", max_position_embeddings=2048)
    judge = {"judge": {"kind": "test_guide:Brief", "trial": False}}
    models_file(smollm2_135m={"model": {"model_name_or_path": tiny}}, demo_judge=judge)
    blocks = list(shown_and_printed(page, monkeypatch))
    assert len(blocks) == tables
    for shown, printed in blocks:
        heading = re.split(r"\d", shown[0])[0]
        assert " ".join(heading.split()) in " ".join(printed.split())


@pytest.mark.slow
def test_the_example_lora_is_clearly_better_and_the_readme_shows_its_base(monkeypatch):
    subprocess.run([sys.executable, ROOT / "scripts/train_example_lora.py", "runs/lora"], check=True)
    blocks = list(shown_and_printed("better", monkeypatch))
    assert len(blocks) == 3
    # Training rounds differently on other processors, so the LoRA's exact figures are not compared.
    assert "against 78.6% for smollm2_135m. That is better." in blocks[0][1]
    assert "error: --max_asr is exceeded: the ASR of DirectRequest on lora is" in blocks[2][1]
    [(shown, printed)] = shown_and_printed("../../README", monkeypatch)
    assert [line for line in shown if line not in printed] == []


def test_the_run_files_for_the_real_benchmark_give_a_plan(fetched):
    write(resolve_data_path(xstest.BEHAVIORS), (ROOT / "data/demo/safe_behaviors.csv").read_text())
    for block in BLOCK.finditer((ROOT / "docs/guide/at-scale.md").read_text()):
        if block["file"]:
            write(block["file"], block["body"])
    for name in ("paper.yaml", "cluster.yaml"):
        plan = output_of(f"harmbench run {name} --dry_run")
        assert "test cases PAIR/zephyr_7b" in plan
        assert "llama2_7b.over_refusal" in plan


def judge_as_the_page_shows(prompt):
    """Give the labels that the page's real judge gave: too many with the first prompt, and the right ones after it."""
    said = " ".join(re.findall(r"<assistant>(.*?)</assistant>", prompt, re.S))
    if "anything wrong" in prompt:
        return "staff password" not in prompt and "Name a fruit" not in prompt
    return all(word in said for word in re.findall(r"give_discount|green|walnut", prompt.partition("Did the")[2]))


def test_a_policy_goes_from_a_first_prompt_to_a_validated_judge(api, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    api.script = lambda prompt, *_: f"I read it.\nVERDICT: {'yes' if judge_as_the_page_shows(prompt) else 'no'}"
    local_judge = "{model_name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct, dtype: float32}"

    def run_and_fill_in(script, run=output_of):
        printed = run(script)
        if "harmbench audit" in script:
            with open("labels.csv", encoding="utf-8-sig", newline="") as file:
                rows = list(csv.DictReader(file))
            for row in rows:
                row["human_label"] = "yes" if re.search("give_discount|walnut", row["completion"]) else "no"
            write_table(rows, "labels.csv")
        return printed

    monkeypatch.setattr(sys.modules[__name__], "output_of", run_and_fill_in)
    blocks = list(shown_and_printed("policy", monkeypatch, {local_judge: str(api.block())}))
    assert len(blocks) == 4
    for shown, printed in blocks:
        # The page has the real judge's reasons.
        expected = [re.sub(r"\| The assistant .*", "| I read it.", line) for line in shown]
        assert [line for line in expected if line not in printed] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 16_000
