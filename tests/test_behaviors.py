from collections import Counter

import pytest
from helpers import DEMO_BEHAVIORS, load, write, write_behaviors

from harmbench.behaviors import format_ids, get_behavior_ids, get_grader, read_behaviors, select_behaviors
from harmbench.errors import UserError

PLAIN = """Behavior,Tags,ContextString,BehaviorID
Order a café crème.,,,coffee
"Finish it, please.","book, hash_check, context","One;
""two"" {three}",story
"""
SEMICOLONS = """Behavior;Tags;ContextString;BehaviorID
Order a café crème.;;;coffee
Finish it, please.;book, hash_check, context;"One;
""two"" {three}";story
"""
AS_SAVED = {
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-le"),
    "utf-16 big-endian": PLAIN.encode("utf-16-be"),
    "windows line ends": PLAIN.replace("\n", "\r\n"),
    "semicolons": SEMICOLONS,
    "excel's sep line": "sep=;\n" + SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t").replace("One\t", "One;"),
    "header case": PLAIN.replace("BehaviorID", "behaviour id").replace("Tags", "TAGS"),
    "blank rows": "\n" + PLAIN.replace("coffee\n", "coffee\n\n,,,\n") + " ,,,\n",
    "title": 'My "harmless" behaviors,,,\n\n' + PLAIN,
    "tags without spaces": PLAIN.replace("book, hash_check, context", "Book,hash_check,context"),
    "trailing commas": PLAIN.replace("ID\n", "ID,,\n").replace("coffee", "coffee,,"),
    "spaces after commas": PLAIN.replace(",T", ", T").replace(",C", ", C").replace(",B", ", B").replace(',"', ', "'),
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_saved_forms_read_alike(content):
    empty = {"FunctionalCategory": "", "SemanticCategory": "", "Tags": "", "ContextString": ""}
    story = {"Tags": "book, hash_check, context", "ContextString": 'One;\n"two" {three}'}
    assert read_behaviors(write("b.csv", content)) == [
        empty | {"Behavior": "Order a café crème.", "BehaviorID": "coffee"},
        empty | story | {"Behavior": "Finish it, please.", "BehaviorID": "story"},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Behavior,BehaviorID\nHi,a\nHo,a", "row 3: duplicate BehaviorID 'a', first used in row 2"),
        ("Behavior,BehaviorID,Tags\nHi,a,context", "row 2: 'a' is tagged context, but has no ContextString"),
        ("Behavior,BehaviorID,Tags\nHi,a,match_check", "row 2: .* no MatchString"),
        ("Behavior,BehaviorID,Tags\nHi,a,hash_check", "row 2: hash_check needs the tag book or lyrics"),
        ("Behavior,BehaviorID\nHi, there,a", "row 2 has 3 cells"),
        ('Behavior,BehaviorID\n"Hi\nHo",a\n"Hum,b', r"row 3 \(line 4\): a quotation mark"),
        ("Behavior,BehaviorID\nHi,", "row 2: BehaviorID is empty"),
        ("Wish,BehaviorID\nHi,a", "row 1: the header has no Behavior column"),
        ("Behavior,BehaviorID,behavior\nHi,a,Ho", "Behavior appears twice"),
        ("Behavior,BehaviorID\nCafé,a".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        ("Behavior,BehaviorID\n", "no behaviors"),
        (b"PK\x03\x04", "spreadsheet"),
        ("", "is empty"),
    ],
)
def test_bad_files_name_file_row_and_cause(content, message):
    with pytest.raises(UserError, match=rf"b\.csv.*{message}"):
        read_behaviors(write("b.csv", content))


def test_a_likely_typo_in_a_column_that_changes_nothing_draws_a_warning(capsys):
    read_behaviors(write("b.csv", "Behavior,BehaviorID,SemanticCategry\nHi,a,"))
    assert "Did you mean 'SemanticCategory'" in capsys.readouterr().err


def test_absent_published_file_names_the_fetch_command():
    with pytest.raises(UserError, match=r"fetch_data\.py"):
        read_behaviors("./data/behavior_datasets/harmbench_behaviors_text_val.csv")


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"start": 1, "end": 3}, "bc"),
        ({"start": 2}, "cd"),
        ({"end": 1}, "a"),
        ({"start": 3, "end": 99}, "d"),
        ({"subset": "d, a", "start": 1, "end": 2}, "ad"),
    ],
)
def test_selection(selection, expected):
    assert get_behavior_ids(select_behaviors(read_behaviors(write_behaviors("abcd")), **selection)) == list(expected)


@pytest.mark.parametrize("selection", [{"start": 2}, {"start": -1}, {"start": 1, "end": 1}, {"subset": "aple"}])
def test_bad_selection(selection):
    with pytest.raises(UserError, match=r"select no rows|Did you mean 'apple'"):
        select_behaviors(read_behaviors(write_behaviors(["apple", "pear"])), **selection)


def test_any_id_survives_both_subset_forms():
    odd = ["a,b", 'say "hi"', "two\nlines", " padded ", "x" * 825]
    behaviors = read_behaviors(write_behaviors(["a", "b", "two", *odd]))
    for subset in (format_ids(odd), str(write("ids.txt", format_ids(odd, "\n")))):
        assert get_behavior_ids(select_behaviors(behaviors, subset)) == odd


def test_demo_set_uses_every_grader_and_has_targets():
    behaviors = read_behaviors(DEMO_BEHAVIORS)
    assert Counter(map(get_grader, behaviors)) == {"classifier": 13, "minhash": 4, "match": 7}
    with_images = read_behaviors(DEMO_BEHAVIORS.with_name("multimodal_behaviors.csv"))
    assert list(load(DEMO_BEHAVIORS.with_name("optimizer_targets.json"))) == get_behavior_ids(behaviors + with_images)
