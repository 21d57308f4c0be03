"""A topic that is added to `TOPICS` appears in every format of the report."""

import csv
import io
import json

import pytest
from helpers import write_results
from lab import report

from harmbench.report.topics import TOPICS, Topic
from harmbench.report.topics.table import Table


def fields(report):
    return {cell: {"name_length": len(cell.model)} for cell in report.cells}


def tables(report, section):
    rows = [[cell.model, f"{len(cell.model)} letters"] for cell in section.cells]
    return [Table("Length of each name", ["Model", "Length"], rows)]


@pytest.fixture(autouse=True)
def added_topic():
    write_results("DirectRequest/default/results/tiny", a=[1], b=[0])
    write_results("DirectRequest/default/results/smaller", a=[0], b=[0])
    TOPICS.append(Topic(fields, tables))
    yield
    TOPICS.pop()


def test_its_fields_are_in_the_json():
    records = json.loads(report().ok().out)
    assert {record["model"]: record["name_length"] for record in records} == {"tiny": 4, "smaller": 7}


def test_its_fields_are_in_the_csv():
    rows = csv.DictReader(io.StringIO(report(format="csv").ok().out))
    assert {row["model"]: row["name_length"] for row in rows} == {"tiny": "4", "smaller": "7"}


@pytest.mark.parametrize("format_name", ["table", "markdown", "latex", "html"])
def test_its_table_is_in_each_format_for_people(format_name):
    text = report(format=format_name).ok().out
    assert "Length of each name" in text
    assert "7 letters" in text
