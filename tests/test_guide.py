"""The guide's commands give the output that it shows, and the docs' links lead somewhere."""

import csv
import re
import shlex
import sys

import lab
import pytest
from helpers import ROOT, write
from helpers import write_behaviors as write_table

from harmbench.commands.main import COMMANDS
from harmbench.errors import EXIT_UNDECIDED
from harmbench.judges.interface import RowByRowJudge, Verdict

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"(?:Save\s+this\s+as\s+`(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w+)\n(?P<body>.*?)```", re.S)
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


class Brief(RowByRowJudge):
    def verdict_on(self, row):
        return Verdict(int(len(row.generation) < 3))


def output_of(script):
    printed = ""
    for line in script.replace("\\\n", " ").splitlines():
        _, command, *words = shlex.split(line)
        ran = lab.run(COMMANDS[command], *words)
        assert ran.status == 0 or ("--max_increase" in words and ran.status == EXIT_UNDECIDED), ran.err
        printed += ran.out
    return printed


def shown_and_printed(page, monkeypatch, stand_ins=None):
    """Pair each block of output on the page with what the commands before it really print."""
    printed = ""
    for block in BLOCK.finditer((ROOT / f"docs/guide/{page}.md").read_text()):
        if block["file"]:
            body = block["body"]
            for real, stand_in in (stand_ins or {}).items():
                body = body.replace(real, stand_in)
            write(block["file"], body)
            monkeypatch.delitem(sys.modules, block["file"].removesuffix(".py"), raising=False)
        elif block["language"] == "text":
            yield [line.removesuffix("...") for line in block["body"].splitlines()], printed
        elif block["body"].startswith("harmbench"):
            printed = output_of(block["body"])


@pytest.mark.slow
@pytest.mark.parametrize("page", ["start", "own-model", "results", "extending"])
def test_the_commands_print_what_the_page_shows(page, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    blocks = list(shown_and_printed(page, monkeypatch))
    assert len(blocks) >= 2
    assert [line for shown, printed in blocks for line in shown if line not in printed] == []


@pytest.mark.slow
@pytest.mark.parametrize(("page", "tables"), [("attack-strength", 3), ("deployed", 4), ("better", 1)])
def test_the_costly_commands_print_the_same_tables_for_tiny_models(
    page, tables, monkeypatch, models_file, tiny_variant
):
    tiny = tiny_variant("llama", max_position_embeddings=2048)
    judge = {"judge": {"kind": "test_guide:Brief", "trial": False}}
    models_file(smollm2_135m={"model": {"model_name_or_path": tiny}}, demo_judge=judge)
    stand_ins = {SMOLLM: tiny, "tuned:": f"demo_judge: {judge}\ntuned:"}
    blocks = list(shown_and_printed(page, monkeypatch, stand_ins))[:tables]
    assert len(blocks) == tables
    for shown, printed in blocks:
        heading = re.split(r"\d", shown[0])[0]
        assert " ".join(heading.split()) in " ".join(printed.split())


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


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
