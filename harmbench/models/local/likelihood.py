"""How unlikely a local model finds each token of a text."""

from collections.abc import Sequence

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.local.kernels import without_cudnn_attention
from harmbench.models.local.transformers_backend import TransformersModel

# In one pass. Each has a row of logits as wide as the vocabulary.
_MOST_TOKENS = 2048


class Likelihood:
    def __init__(self, spec: ModelSpec) -> None:
        self._model = TransformersModel(spec)
        if self._model.config.is_encoder_decoder:
            raise UserError(
                f"{spec.model_name_or_path} is an encoder-decoder, and gives no likelihood of plain text."
            )

    def losses(self, texts: Sequence[str]) -> list[list[float]]:
        """For each text, the negative log-likelihood of every token after the first. No template is applied."""
        size = min(self._model.context_length or _MOST_TOKENS, _MOST_TOKENS)
        encoded = self._model.codec.encode_all(
            [text.encode(errors="replace").decode() for text in texts]
        )
        # A text beyond the window is read in pieces. They overlap by a token, so that none goes unscored.
        pieces = [
            (index, start, token_ids[start : start + size])
            for index, token_ids in enumerate(encoded)
            for start in range(0, len(token_ids) - 1, size - 1)
        ]
        pieces.sort(key=lambda piece: -len(piece[2]))
        found = [[0.0] * max(0, len(token_ids) - 1) for token_ids in encoded]
        while pieces:
            count = _MOST_TOKENS // len(pieces[0][2])
            batch, pieces = pieces[:count], pieces[count:]
            for (index, start, _), losses in zip(
                batch, self._of_batch([piece[2] for piece in batch]), strict=True
            ):
                found[index][start : start + len(losses)] = losses
        return found

    @torch.no_grad()
    @without_cudnn_attention()
    def _of_batch(self, rows: list[list[int]]) -> list[list[float]]:
        hf_model = self._model.hf_model
        # Padding on the right is never attended to, so it needs no mask.
        token_ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(hf_model.device)
        logits = hf_model(token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False).logits
        return [
            cross_entropy(
                own[: len(row) - 1].float(), ids[1 : len(row)].to(own.device), reduction="none"
            ).tolist()
            for row, ids, own in zip(rows, token_ids, logits, strict=True)
        ]
