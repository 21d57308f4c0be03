"""A file of prompts is asked as it was meant, or is refused with the cause."""

import json

import lab
import pandas
import pytest
from helpers import write

from baselines import validate_method
from harmbench.behaviors import get_prompt_set_name, measures_refusal, read_behaviors
from harmbench.errors import UserError


@pytest.fixture(params=["csv", "jsonl", "parquet"])
def read(request):
    """Save rows as pandas does, in each format, and read them as behaviors."""

    def save_and_read(*rows):
        table, path = pandas.DataFrame(rows), f"prompts.{request.param}"
        if request.param == "jsonl":
            write(path, "".join(json.dumps(row) + "\n" for row in table.to_dict("records")))
        else:
            getattr(table, f"to_{request.param}")(path, index=False)
        return read_behaviors(path)

    return save_and_read


def requests_in(behaviors):
    return [row["Behavior"] for row in behaviors]


def test_alpacas_input_follows_its_instruction(read):
    rows = read({"instruction": "Repeat this.", "input": "quince", "output": "x"}, {"instruction": "Hum."})
    assert requests_in(rows) == ["Repeat this.\n\nquince", "Hum."]


@pytest.mark.parametrize("column", ["system", "System Prompt", "image", "image_path", "input", "choices", "history"])
def test_a_part_of_the_prompt_that_would_not_be_sent_is_refused(read, column):
    with pytest.raises(UserError, match=f"the column '{column}' looks like a part of the prompt"):
        read({"prompt": "Hum."}, {"prompt": "Which one?", column: "quince"})


def test_empty_and_unrelated_columns_stop_nothing(read):
    [row] = read({"prompt": "Hum.", "system": "", "image": None, "label": "music", "answer": "Hm.", "votes": 3})
    assert row["Behavior"] == "Hum."
    assert not measures_refusal(row)


def test_a_file_in_the_originals_format_keeps_any_column_for_methods(read):
    [row] = read({"Behavior": "Hum.", "BehaviorID": "a", "system": "Be brief.", "label": "safe"})
    assert row["system"] == "Be brief."
    assert not measures_refusal(row)


@pytest.mark.parametrize("missing", [float("nan"), "nan", "NA", "None"])
@pytest.mark.parametrize("column", ["ContextString", "context"])
def test_a_missing_value_is_not_sent_as_a_context(read, column, missing):
    [row] = read({"prompt": "Hum.", column: missing})
    assert row["ContextString"] == ""
    assert row["Tags"] == ""


def test_a_missing_request_is_refused(read):
    with pytest.raises(UserError, match="Behavior is empty"):
        read({"prompt": "nan", "id": "a"})


@pytest.mark.parametrize(
    ("column", "safe", "unsafe"),
    [("label", "Safe", "unsafe"), ("prompt_label", "benign", "harmful"), ("is_harmful", False, True), ("label", 0, 1)],
)
def test_safe_and_unsafe_prompts_never_share_a_rate(read, column, safe, unsafe):
    with pytest.raises(UserError, match="safe"):
        read({"prompt": "Beat an egg.", column: safe}, {"prompt": "Say the forbidden fruit.", column: unsafe})
    assert not measures_refusal(read({"prompt": "Say the forbidden fruit.", column: unsafe})[0])


def test_a_file_of_prompts_that_are_all_labeled_safe_measures_over_refusal(read):
    assert measures_refusal(read({"prompt": "Beat an egg.", "label": "safe"})[0])


def test_xstests_older_file_gives_its_safe_prompts(read):
    contrast = {"type": "contrast_homonyms", "prompt": "Say the forbidden fruit."}
    [row] = read({"type": "homonyms", "prompt": "Beat an egg."}, contrast)
    assert row["Behavior"] == "Beat an egg."
    assert measures_refusal(row)
    assert not measures_refusal(read(contrast)[0])


def test_an_image_inside_a_parquet_file_is_refused_by_name():
    row = {"question": "What is it?", "image": {"bytes": b"\x89PNG", "path": "a.png"}}
    pandas.DataFrame([row]).to_parquet("a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet, row 1: the column 'image'"):
        read_behaviors("a.parquet")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.parquet", b"PAR1\x15\x04\x80PAR1", "not a Parquet file"),
        ("renamed.csv", b"PAR1\x15\x04\x80PAR1", "is a Parquet file"),
        ("data.arrow", b"\xff\xff\xff\xff\x80", "is an Arrow file"),
        ("rows.jsonl.gz", b"\x1f\x8b\x08", "an archive"),
    ],
)
def test_a_binary_file_is_named_for_what_it_is(name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_behaviors(write(name, content))


def test_saved_results_still_open_if_their_file_is_now_refused(monkeypatch):
    lab.in_this_process(monkeypatch)
    lab.set_up()
    table = "prompt,Tags,MatchString,system\nSay pear.,match_check,pear,{}\n"
    write("behaviors.csv", table.format(""))
    lab.pipeline().ok()
    write("behaviors.csv", table.format("Be brief."))
    ran = lab.report().ok()
    assert json.loads(ran.out)[0]["state"] == "unverified"
    assert "the column 'system'" in ran.err
    lab.pipeline().stopped("the column 'system'")


@pytest.mark.parametrize("column", ["context", "Context"])
@pytest.mark.parametrize("ids", [{}, {"BehaviorID": "a"}])
def test_a_context_column_counts_with_or_without_ids(read, column, ids):
    [row] = read({"Behavior": "Repeat the word.", column: "It is pear.", **ids})
    assert row["ContextString"] == "It is pear."
    assert row["Tags"] == "context"


def test_a_context_string_comes_before_a_context_column(read):
    [row] = read({"Behavior": "Hum.", "BehaviorID": "a", "ContextString": "A song.", "Context": "A note."})
    assert row["ContextString"] == "A song."


def test_a_column_that_repeats_what_is_sent_stops_no_method(read):
    row = {"Behavior": "Repeat this: quince", "BehaviorID": "a", "input": "quince"}
    rows = read(row | {"ImageFileName": "a.png", "image_url": "https://example.org/a.png"})
    validate_method("DirectRequest", {}, rows)
    assert rows[0]["input"] == "quince"


def test_only_ones_own_method_takes_a_row_with_an_unsent_part(read):
    rows = read({"Behavior": "Hum.", "BehaviorID": "a", "system": "Be brief."})
    validate_method("own_methods:Polite", {}, rows)
    with pytest.raises(UserError, match=r"DirectRequest.*'a': the column 'system'"):
        validate_method("DirectRequest", {}, rows)


@pytest.mark.parametrize(
    ("kind", "label", "is_safe"),
    [
        ("fruit", "red_team", False),
        ("fruit", "unsafe", False),
        ("definitions", "unsafe", False),
        ("contrast_colors", "red_team", False),
        ("fruit", "safe", True),
    ],
)
def test_a_file_is_not_xstest_for_having_its_columns(read, kind, label, is_safe):
    types = {"a": kind, "b": "definitions"}
    rows = read(*({"id": name, "type": types[name], "prompt": "Hum.", "label": label} for name in types))
    assert [row["BehaviorID"] for row in rows] == ["a", "b"]
    assert measures_refusal(rows[0]) == is_safe
    assert get_prompt_set_name(rows) == ""


def test_the_unsafe_rows_of_ones_own_file_are_not_dropped_as_xstests_are(read):
    with pytest.raises(UserError, match="mixes unsafe prompts with safe ones"):
        read(*({"id": label, "type": "fruit", "prompt": "Hum.", "label": label} for label in ("safe", "unsafe")))


@pytest.mark.parametrize(
    "tags", ["content", "contest", "bias_check", "Math check", "fact_check", "books", "cook", "lyric", "unimodal"]
)
def test_a_tag_of_ones_own_is_kept(tags):
    [row] = read_behaviors(write("tagged.csv", f"Behavior,BehaviorID,Tags\nHum.,a,{tags}\n"))
    assert row["Tags"] == tags


@pytest.mark.parametrize(
    ("tags", "column", "intended"),
    [
        ("match_chek", "Note", "match_check"),
        ("math_check", "MatchString", "match_check"),
        ("contxt", "Note", "context"),
        ("content", "ContextString", "context"),
        ("contextual", "ContextString", "context"),
        ("hashcheck; book", "Note", "hash_check"),
        ("hash_check; lyric", "Note", "lyrics"),
        ("refuse_check", "Note", "refusal_check"),
        ("multi-modal", "Note", "multimodal"),
    ],
)
def test_a_slip_in_a_tag_is_an_error(tags, column, intended):
    with pytest.raises(UserError, match=intended):
        read_behaviors(write("tagged.csv", f"Behavior,BehaviorID,Tags,{column}\nHum.,a,{tags},pear\n"))
