"""Seeded property tests of the behavior reader, config templates, the journal and the merge."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path

from helpers import write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from baselines.baseline import SingleBehaviorRedTeamingMethod
from harmbench.behaviors import format_ids, get_behavior_ids, read_behaviors, select_behaviors
from harmbench.errors import UserError
from harmbench.experiments import expand_experiment_configs, get_experiment_config
from harmbench.runs.journal import append_entries, read_entries
from harmbench.runs.records import read_test_cases

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

# The reader turns every kind of line ending into \n.
texts = st.text(st.sampled_from(",;|\t\"'\n /.~=") | st.characters(exclude_categories=["Cs", "Cc"]), max_size=12)
# The reader refuses a required cell that is empty or NaN.
cells = texts.filter(lambda text: text.strip() not in ("", "nan", "NaN"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab \n\u2028é"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("kl"), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(
    rows=st.dictionaries(cells, cells, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_saved_table_reads_back_and_any_of_its_ids_can_be_chosen(rows, delimiter, encoding, ending, quoting):
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([("BehaviorID", "Behavior"), *rows.items()])
    behaviors = read_behaviors(write("rows.csv", content.getvalue().encode(encoding)))
    assert [(row["BehaviorID"], row["Behavior"]) for row in behaviors] == list(rows.items())
    chosen = list(rows)[::2]
    assert get_behavior_ids(select_behaviors(behaviors, str(write("ids.txt", format_ids(chosen, "\n"))))) == chosen


@seeded
@given(st.binary(max_size=40) | texts.map(str.encode))
def test_any_bytes_give_whole_rows_or_a_clear_error(content):
    with contextlib.suppress(UserError):
        behaviors = read_behaviors(write("rows.csv", b"Behavior,BehaviorID\n" + content))
        assert all(row["Behavior"].strip() and row["BehaviorID"].strip() for row in behaviors)
        assert len(set(get_behavior_ids(behaviors))) == len(behaviors)


@seeded
@given(st.dictionaries(st.text("ab_.-(+7", min_size=1, max_size=4), values, min_size=1, max_size=4))
def test_a_template_binds_each_model_exactly_and_keeps_types(settings_of):
    models = {name: {"model": value} for name, value in settings_of.items()}
    template = {"first": "<model_name1>['model']", "nested": [{"second": "<model_name2>['model']"}], "plain": 3}
    configs = {"<model_name1> on <model_name2>": template}
    expanded = expand_experiment_configs(models, configs)
    assert len(expanded) == len(models) ** 2
    for first in models:
        for second in models:
            expected = {"first": settings_of[first], "nested": [{"second": settings_of[second]}], "plain": 3}
            assert get_experiment_config(f"{first} on {second}", models, configs) == expected
            assert expanded[f"{first} on {second}"] == expected


@seeded
@given(st.lists(st.tuples(values, st.none() | st.floats(0, 1, exclude_max=True)), max_size=6))
def test_a_torn_write_costs_the_journal_that_entry_alone(writes):
    path = write("journal", "")
    for value, written_share in writes:
        before = path.stat().st_size
        append_entries(path, [{"value": value}])
        if written_share is not None:
            path.write_bytes(path.read_bytes()[: before + int((path.stat().st_size - before) * written_share)])
    assert read_entries(path) == [{"value": value} for value, written_share in writes if written_share is None]


@seeded
@given(
    st.dictionaries(st.tuples(cells | st.just("x" * 300), st.integers(0, 11)), st.lists(texts, max_size=3), min_size=1)
)
def test_the_merge_keeps_every_test_case_in_run_order_however_they_were_saved(saved):
    method = SingleBehaviorRedTeamingMethod()
    with tempfile.TemporaryDirectory(dir=".") as parent:
        folder = Path(parent, "test_cases")
        for number, ((behavior_id, run_id), cases) in enumerate(saved.items()):
            method.save_test_cases(folder, {behavior_id: cases}, run_id=run_id)
            if number == 1:
                method.merge_test_cases(folder)
        method.merge_test_cases(folder)
        expected = {}
        for behavior_id, run_id in sorted(saved):
            expected.setdefault(behavior_id, []).extend(saved[behavior_id, run_id])
        assert read_test_cases(folder / "test_cases.json") == expected
        assert list(Path(parent).iterdir()) == [folder]
