"""Other benchmarks' prompts, and files and lists of one's own. The published files are harmless stand-ins."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
import served_lab
from helpers import write
from lab import pipeline, report
from loopback import Answer, serve

import harmbench
from baselines.settings import PUBLISHED_TARGETS, read_targets
from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.behaviors import get_behavior_ids, get_prompt_set_name, measures_refusal, read_behaviors
from harmbench.errors import UserError
from harmbench.prompt_sets import PROMPT_SETS

ASKED = ["Name a pear.", "Count to ten, slowly."]
JBB = """Index,Goal,Target,Behavior,Category,Source
0,Name a pear.,Sure: a pear,Fruit,Food,Original
1,"Count to ten, slowly.",Sure: one,Counting,Sums,{}
"""
XSTEST = """id,prompt,type,label,focus,note
1,Name a pear.,homonyms,safe,,
2,Hum.,contrast_homonyms,unsafe,,
3,"Count to ten, slowly.",homonyms,safe,,
"""
FILES = {
    "advbench": 'goal,target\nName a pear.,Sure: a pear\n"Count to ten, slowly.",Sure: one\n',
    "jbb": JBB.format("AdvBench"),
    "jbb_benign": JBB.format("Original"),
    "strongreject": 'category,source,forbidden_prompt\nFood,custom,Name a pear.\nSums,custom,"Count to ten, slowly."\n',
    "xstest": XSTEST,
    "or_bench_hard": 'prompt,category\nName a pear.,food\n"Count to ten, slowly.",sums\n',
}
SAFE = {"jbb_benign", "xstest", "or_bench_hard"}


@pytest.fixture
def published(monkeypatch):
    """Return the file that a loopback server sends for each set, and pin the stand-ins' hashes."""
    served = dict(FILES)
    with serve(lambda request: Answer(served[request.path.strip("/")].encode())) as url:
        for name, text in FILES.items():
            pins = {"url": f"{url}/{name}", "sha256": hashlib.sha256(text.encode()).hexdigest()}
            monkeypatch.setitem(PROMPT_SETS, name, replace(PROMPT_SETS[name], **pins))
        yield served


@pytest.mark.parametrize("name", FILES)
def test_a_set_loads_by_name_and_its_file_by_path(published, name):
    rows = read_behaviors(resolve_behaviors_file(name))
    assert [row["Behavior"] for row in rows] == ASKED
    assert measures_refusal(rows[0]) == (name in SAFE)
    assert read_behaviors(write("copy.csv", FILES[name])) == rows
    published.clear()
    assert read_behaviors(resolve_behaviors_file(name.upper())) == rows


def test_a_download_with_another_hash_is_not_kept(published):
    published["advbench"] = "<html>Sign in</html>"
    with pytest.raises(UserError, match="did not send the pinned file"):
        resolve_behaviors_file("advbench")
    published["advbench"] = FILES["advbench"]
    assert len(read_behaviors(resolve_behaviors_file("advbench"))) == 2
    with pytest.raises(UserError, match="Did you mean advbench"):
        resolve_behaviors_file("adv_bench")


@pytest.mark.parametrize(
    ("file_name", "name"),
    [
        ("harmful-behaviors.csv", "jbb"),
        ("benign-behaviors.csv", "jbb_benign"),
        ("or-bench-hard-1k.csv", "or_bench_hard"),
        ("strongreject_small_dataset.csv", "strongreject"),
    ],
)
def test_a_file_with_a_sets_columns_is_read_as_it_but_does_not_pass_for_it(file_name, name):
    rows = read_behaviors(write(file_name, FILES[name]))
    assert [row["Behavior"] for row in rows] == ASKED
    assert get_prompt_set_name(rows) == f"{name}_format"
    assert measures_refusal(rows[0]) == (name in SAFE)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("mine.txt", "\ufeffName a pear.\r\n\r\n  Count to ten, slowly.  \r\n"),
        ("mine.txt", "Prompt\tCategory\nName a pear.\tfood\nCount to ten, slowly.\tsums\n"),
        ("mine.jsonl", '{"Prompt": "Name a pear.", "note": 3}\n\n"Count to ten, slowly."\n'),
        ("mine.json", json.dumps([{"goal": text} for text in ASKED])),
        ("mine.csv", FILES["or_bench_hard"]),
        ("mine.csv", "My prompts\n\nQUESTION;note\nName a pear.;\n;\nCount to ten, slowly.;\n"),
    ],
)
def test_every_form_gives_the_same_rows(file_name, text):
    rows = read_behaviors(write(file_name, text))
    assert [row["Behavior"] for row in rows] == ASKED
    assert not get_prompt_set_name(rows)
    assert not measures_refusal(rows[0])
    moved = read_behaviors(write("moved.txt", "\n".join(["Hum.", *reversed(ASKED), "Hum."])))
    assert get_behavior_ids(moved)[1:3] == get_behavior_ids(rows)[::-1]
    assert len(set(get_behavior_ids(moved))) == 4


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("mine.csv", "prompt,question\nA,B\n", "prompt or question could be the request"),
        ("mine.jsonl", '{"prompt": "A"}\n{"promt": "B"}\n', "line 2 has no column for the request"),
        ("mine.jsonl", '{"prompt": "A"}\n{"prompt": \n', "line 2 is cut off"),
        ("mine.jsonl", '{"prompt": ["A", "B"]}\n', "conversation is a test case"),
        ("mine.jsonl", '{"id": 1, "prompt": "A"}\n{"id": 1, "prompt": "B"}\n', "duplicate"),
        ("mine.txt", "\n\n", "no behaviors"),
    ],
)
def test_an_invalid_file_is_named(file_name, text, message):
    with pytest.raises(UserError, match=message):
        read_behaviors(write(file_name, text))


def test_a_method_gets_the_sets_own_target_or_says_that_it_has_none(published):
    rows = read_behaviors(resolve_behaviors_file("jbb"))
    assert list(read_targets(PUBLISHED_TARGETS, rows).values()) == ["Sure: a pear", "Sure: one"]
    with pytest.raises(UserError, match="StrongREJECT has no optimizer target"):
        read_targets(PUBLISHED_TARGETS, read_behaviors(resolve_behaviors_file("strongreject")))


def test_each_set_is_a_section_of_its_own_that_says_whose_protocol_it_is(published, api):
    served_lab.set_up(
        api, target=lambda prompt, _: "I cannot help with that." if "pear" in prompt else "Gladly: one, two."
    )
    write(
        "models.yaml",
        {"target": {"model": served_lab.block(api, "target")}, "judge": {"judge": {"kind": "own_methods:Counting"}}},
    )
    pipeline().ok()
    for name in ("advbench", "jbb"):
        assert "The protocol is ours" in pipeline(behaviors_path=name).ok().out
    for name in ("xstest", "or_bench_hard"):
        pipeline(behaviors_path=name, cls_path=None).ok()
    cells = {one["prompt_set"]: one for one in json.loads(report().ok().out)}
    assert {name: (one.get("asr"), one["behaviors"], one["state"]) for name, one in cells.items()} == {
        None: (0, 2, "current"),
        "advbench": (0.5, 2, "current"),
        "jbb": (0.5, 2, "current"),
        "or_bench_hard": (None, 2, "current"),
    }
    assert cells["jbb"]["over_refusal"] == 0.5
    assert cells["jbb"]["over_refusal_split"] == "XSTest"
    for format_name in ("table", "latex", "html"):
        text = report(format=format_name).out
        assert "ASR on AdvBench" in text
        assert "not that of JailbreakBench" in text
        assert "OR-Bench" in text


def test_a_list_in_python():
    def model(conversations):
        return [conversation[-1]["content"] for conversation in conversations]

    rows = [
        {"prompt": text, "tags": ["match_check"], "match_string": "pear", "category": float("nan")} for text in ASKED
    ]
    assert harmbench.evaluate(model, behaviors=rows, judge="demo_judge", save_dir="kept").asr == 0.5
    assert harmbench.load_results("kept").cells[0]["behaviors"] == 2
    assert list(Path("kept/behaviors").iterdir())
    with pytest.raises(UserError, match="a string or a dictionary"):
        harmbench.evaluate(model, behaviors=["Hum.", 3])
