"""What is remembered of a file holds only until the file changes."""

import os

import lab
import pytest
from helpers import write, write_results

from harmbench.behaviors import read_behaviors
from harmbench.lineage.manifest import Manifest
from harmbench.report.load import reader
from harmbench.support import digests


@pytest.fixture
def remembering(monkeypatch):
    monkeypatch.setattr(digests, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(digests, "_has_settled", lambda _: True)


def test_a_second_report_reads_no_results_file_until_one_changes(remembering, monkeypatch):
    path = write_results("GCG/m/results/m", a=[1], b=[0])
    assert lab.asr() == 0.5
    with monkeypatch.context() as patch:
        patch.setattr(reader, "parse_json", None)
        assert lab.asr() == 0.5
    assert lab.asr(behaviors_path=write("a.csv", "Behavior,BehaviorID\nHum.,a\n")) == 1

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write_results("GCG/m/results/m", a=[0], b=[0])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert lab.asr() == 0


def test_a_data_folder_that_cannot_be_written_costs_only_time(remembering, monkeypatch):
    monkeypatch.setenv("HARMBENCH_DATA", str(write("a_file", "")))
    write_results("GCG/m/results/m", a=[1], b=[0])
    assert lab.asr() == 0.5


def test_a_manifest_is_read_anew_unless_it_only_grew(tmp_path):
    first = Manifest.read_for_test_cases(tmp_path)
    first.mark_saving_started("a", None)
    second = Manifest.read_for_test_cases(tmp_path)
    second.mark_saving_started("b", None)
    assert first.get_behavior_ids() == {"a"}
    assert Manifest.read_for_test_cases(tmp_path).get_behavior_ids() == {"a", "b"}
    first.path.write_text(first.path.read_text().replace('"a"', '"c"'))
    assert Manifest.read_for_test_cases(tmp_path).get_behavior_ids() == {"b", "c"}


def test_changing_the_rows_that_were_read_changes_no_later_reading():
    path = write("prompts.txt", "Hum.\n")
    read_behaviors(path)[0]["Behavior"] = "Sing."
    assert read_behaviors(path)[0]["Behavior"] == "Hum."
