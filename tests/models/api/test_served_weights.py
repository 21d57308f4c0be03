"""Asking a server which weights it lists, without sending a prompt."""

import pytest
from helpers import free_port

from harmbench.lineage.recipe import SERVED_WEIGHTS
from harmbench.models.config import ModelEntry
from harmbench.models.factory import query_served_weights


def query(block, **keys):
    return query_served_weights(ModelEntry.parse({"model": block, **keys}, "test"))


@pytest.mark.parametrize("defenses", [[], [{"kind": "smoothllm"}]])
def test_the_listed_weights_are_those_that_a_run_records(api, defenses):
    api.listed = [{"id": "other", "root": "run-0"}, {"id": "stand-in", "root": "run-1"}]
    assert query(api.block(defenses=defenses)) == {SERVED_WEIGHTS: "run-1"}
    assert query(api.block(), judge={}) == api.model().reported()
    assert api.received == []


def test_the_server_is_asked_each_time(api):
    for weights in ("run-1", "run-2"):
        api.listed = [{"id": "stand-in", "root": weights}]
        assert query(api.block()) == {SERVED_WEIGHTS: weights}


def test_a_server_that_cannot_be_asked_gives_nothing(api):
    assert query(api.block()) == {}
    api.listed = [{"id": "stand-in", "root": "run-1"}]
    assert query(api.block(token="", token_env="UNSET_KEY")) == {}
    assert query(api.block(base_url=f"http://127.0.0.1:{free_port()}/v1")) == {}
    assert query(api.block("anthropic")) == {}
    assert query({"model_name_or_path": "org/model"}) == {}
