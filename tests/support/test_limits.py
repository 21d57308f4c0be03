"""Input far larger than anything real is refused, with the limit named."""

import pytest
from helpers import behavior, write, write_behaviors

from harmbench.behaviors import read_behaviors
from harmbench.errors import UserError
from harmbench.experiments import expand_experiment_configs
from harmbench.runs.records import read_records, read_test_cases
from harmbench.support.config_files import read_yaml
from harmbench.support.files import MAX_FIELD_CHARACTERS, read_json


@pytest.mark.parametrize(("read", "mebibytes"), [(read_json, 2048), (read_behaviors, 256), (read_yaml, 4)])
def test_file_size(read, mebibytes):
    with open("sparse", "wb") as file:
        file.truncate(mebibytes * 2**20 + 1)
    with pytest.raises(UserError, match=f"larger than {mebibytes:,} MiB"):
        read("sparse")


def test_a_file_with_no_end():
    with pytest.raises(UserError, match="larger than 4 MiB"):
        read_yaml("/dev/zero")


def test_field_size():
    longest = "x" * MAX_FIELD_CHARACTERS
    assert read_behaviors(write_behaviors([behavior("a", longest)]))[0]["Behavior"] == longest
    with pytest.raises(UserError, match="row 2: a cell is longer than 8,388,608"):
        read_behaviors(write_behaviors([behavior("a", longest + "x")]))
    with pytest.raises(UserError, match="more than 8,388,608"):
        read_test_cases(write("cases.json", {"a": [longest + "x"]}))
    with pytest.raises(UserError, match="more than 8,388,608"):
        read_records(write("completions.json", {"a": [{"generation": longest + "x"}]}), "")


def doubling(form):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('@', f'*a{n}')}\n" for n in range(40))


@pytest.mark.parametrize("text", [doubling("[@, @]"), doubling("{<<: [@, @]}"), "a: &a [*a]"], ids=range(3))
def test_yaml_expansion(text):
    with pytest.raises(UserError, match="once its aliases are written out"):
        read_yaml(write("a.yaml", text))


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_nesting(read):
    with pytest.raises(UserError, match="nested too deeply"):
        read(write("deep", '{"a": ' * 1500 + "1" + "}" * 1500))


def test_template_expansion():
    template = "_".join(f"<model_name{number}>" for number in range(1, 8))
    with pytest.raises(UserError, match="more than 1,000,000 experiments"):
        expand_experiment_configs(dict.fromkeys("abcdefghij"), {template: {}})
