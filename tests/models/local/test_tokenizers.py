"""A Llama-style tokenizer gives SentencePiece's own ids, as it did under transformers 4."""

import random
import shutil

import pytest
import sentencepiece
from helpers import GOLDEN, write
from sentencepiece import sentencepiece_model_pb2

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.local.loading import load_tokenizer


@pytest.fixture(params=["llama", "mistral"])
def folder(request, tmp_path):
    folder = shutil.copytree(GOLDEN / "tiny-llama", tmp_path / "model")
    write(folder / "config.json", {"model_type": request.param})
    return folder


def with_runs_of_spaces(folder):
    """Add runs of spaces with early IDs and the lowest score, so that they merge last as in Llama."""
    path = folder / "tokenizer.model"
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    leaves = [one for one in proto.pieces[259:] if len(one.piece) > 1 and "▁▁" not in one.piece]
    for spaces in ("▁▁", "▁▁▁▁"):
        piece = next((one for one in proto.pieces if one.piece == spaces), None) or leaves.pop(0)
        piece.piece, piece.score = spaces, -1e9
    path.write_bytes(proto.SerializeToString())
    (folder / "tokenizer.json").unlink()


def texts():
    dice = random.Random(0)
    parts = [" ", "  ", "    ", "\n", "the", "fruit", "def f(x):", "|_|", "[/INST]", "é", "梨", ".", "a"]
    return ["".join(dice.choices(parts, k=dice.randint(1, 12))) for _ in range(300)]


@pytest.mark.parametrize(("use_fast", "has_json"), [(False, True), (False, False), (True, False)])
def test_ids_are_sentencepieces(folder, use_fast, has_json):
    if not has_json:
        with_runs_of_spaces(folder)
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    tokenizer = load_tokenizer(ModelSpec(model_name_or_path=str(folder), use_fast_tokenizer=use_fast))
    assert tokenizer(texts())["input_ids"] == oracle.encode(texts(), add_bos=True)


@pytest.mark.parametrize(("legacy", "spelled"), [(False, "fruit"), (True, "▁fruit")])
def test_only_legacy_adds_a_space_after_a_special_token(folder, legacy, spelled):
    tokenizer = load_tokenizer(ModelSpec(model_name_or_path=str(folder), use_fast_tokenizer=False, legacy=legacy))
    tokens = tokenizer.tokenize("Name a</s>fruit")
    assert "".join(tokens[tokens.index("</s>") + 1 :]) == spelled


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizer"])
def test_a_tokenizer_whose_vocabulary_was_never_downloaded_is_refused(name):
    write("half/config.json", {"model_type": "llama"})
    write("half/tokenizer_config.json", {"tokenizer_class": name})
    with pytest.raises(UserError, match="has no vocabulary"):
        load_tokenizer(ModelSpec(model_name_or_path="./half"))
