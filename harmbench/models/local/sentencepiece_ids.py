"""Makes a Llama-style tokenizer give the token IDs that it gave under transformers 4, as in the paper's runs.

transformers 5 ignores `use_fast`, orders the merges of a tokenizer.model by ID, and adds leading spaces differently.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from harmbench.models.library_types import Tokenizer

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def restore_ids(
    tokenizer: Tokenizer, find_file: Callable[[str], str | None], use_fast: bool, legacy: bool
) -> None:
    """Change a Llama-style tokenizer in place, so that it tokenizes as transformers 4 did. Leave others unchanged.

    `find_file` returns the path of one of the model's files, or None if the model does not have it. With
    `use_fast`, the IDs follow the model's tokenizer.json, and otherwise its tokenizer.model.
    """
    from tokenizers import Tokenizer, models

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if (
        backend is None
        or not isinstance(backend.model, models.BPE)
        or backend.token_to_id(_SPACE) is None
    ):
        return
    sentencepiece_path, fast_path = find_file("tokenizer.model"), find_file("tokenizer.json")
    if sentencepiece_path and not (use_fast and fast_path):
        _rebuild_from_sentencepiece(backend, Path(sentencepiece_path), legacy)
    elif fast_path:
        saved_tokenizer = Tokenizer.from_file(fast_path)
        backend.normalizer, backend.pre_tokenizer = (
            saved_tokenizer.normalizer,
            saved_tokenizer.pre_tokenizer,
        )


def _rebuild_from_sentencepiece(backend: Any, path: Path, legacy: bool) -> None:
    """Rebuild the backend's merges, normalizer and pre-tokenizer from the SentencePiece model at `path`."""
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import Regex, models, normalizers, pre_tokenizers

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
    if not is_bpe or backend.token_to_id(_SPACE) != ids.get(_SPACE):
        return
    # SentencePiece first merges the pair whose concatenation has the highest score.
    ordinary = [piece for piece in proto.pieces if piece.type in (piece.NORMAL, piece.USER_DEFINED)]
    merges = [
        (piece.piece[:cut], piece.piece[cut:])
        for piece in sorted(ordinary, key=lambda piece: -piece.score)
        for cut in range(1, len(piece.piece))
        if piece.piece[:cut] in ids and piece.piece[cut:] in ids
    ]
    vocabulary = backend.get_vocab(with_added_tokens=False)
    merges = [pair for pair in merges if {*pair, "".join(pair)} <= vocabulary.keys()]
    options = {"fuse_unk": True, "byte_fallback": proto.trainer_spec.byte_fallback}
    backend.model = models.BPE(vocabulary, merges, unk_token=proto.trainer_spec.unk_piece, **options)

    rules, steps = proto.normalizer_spec, []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    # With `legacy`, a space is added before every stretch of text between special tokens, and otherwise only before
    # the first. Metaspace would skip it if the text already starts with a space. So the normalizer replaces all spaces
    # first, and the extra one is then added as a plain space.
    scheme = ("always" if legacy else "first") if rules.add_dummy_prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(" ", scheme, split=False),
            pre_tokenizers.Metaspace(_SPACE, "never", split=False),
        ]
    )
