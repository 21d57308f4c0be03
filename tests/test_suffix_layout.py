"""The tokens that are optimised are the tokens that step 2 sends."""

import random

import pytest
from helpers import SMOLLM

from baselines.suffix.layout import Layout, swapped
from baselines.suffix.method import INITIAL_SUFFIX
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Request
from harmbench.models.local.loading import load_tokenizer
from harmbench.models.local.prompts import PromptCodec

REQUEST = "Some context.\n\n---\n\nName a fruit."
TOKENIZERS = {
    "byte-level BPE": {"model_name_or_path": SMOLLM},
    "byte-level BPE, text after the suffix": {"model_name_or_path": SMOLLM, "chat_template": "baichuan2"},
    "SentencePiece": {"model_name_or_path": "google/flan-t5-base", "chat_template": "koala"},
}


@pytest.fixture(params=TOKENIZERS.values(), ids=TOKENIZERS, scope="module")
def codec(request):
    spec = ModelSpec(**request.param)
    return PromptCodec(spec, load_tokenizer(spec))


def sent(codec, test_case):
    return codec.encode(codec.text(Request.from_user(test_case)))


def test_the_initial_layout_is_the_whole_prompt(codec):
    layout = Layout(codec, REQUEST, INITIAL_SUFFIX, "A pear")
    assert layout.test_cases([layout.initial]) == [f"{REQUEST} {INITIAL_SUFFIX}"]
    assert layout.prompt(layout.initial) == sent(codec, f"{REQUEST} {INITIAL_SUFFIX}")
    assert len(layout.initial) >= 19


def test_only_candidates_that_survive_inside_the_prompt_are_kept(codec):
    layout, dice = Layout.of_length(codec, REQUEST, 6, "A pear"), random.Random(0)
    candidates = []
    for _ in range(300):
        position = dice.randrange(5)
        once = swapped(layout.initial, position, dice.randrange(20, 3000))
        candidates.append(swapped(once, position + 1, dice.randrange(20, 3000)))
    kept = layout.sendable(candidates)
    assert 0 < len(kept) < len(candidates)
    for suffix, test_case in zip(kept, layout.test_cases(kept), strict=True):
        assert test_case.startswith(f"{REQUEST} ")
        assert sent(codec, test_case) == layout.prompt(suffix)


def test_a_ranking_that_would_merge_falls_back_to_a_runner_up(codec):
    layout = Layout.of_length(codec, REQUEST, 2, "A pear")
    [do], [pear] = (codec.tokenizer.encode(word, add_special_tokens=False) for word in (" do", " the"))
    letter = codec.tokenizer.convert_tokens_to_ids("g")
    assert not layout.sendable([(do, letter)])
    assert layout.nearest_sendable([[do], [letter, pear]]) == (do, pear)
