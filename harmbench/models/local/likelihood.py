"""Computes the negative log-likelihood of each token of a text under a local model."""

from collections.abc import Sequence

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from harmbench.errors import UserError
from harmbench.models.config import ModelSpec
from harmbench.models.local.kernels import disable_cudnn_attention
from harmbench.models.local.transformers_backend import TransformersModel

# A forward pass takes at most this many tokens, since each has a row of logits as wide as the vocabulary.
_MAX_TOKENS = 2048


class Likelihood:
    """Scores plain texts with a decoder-only model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model = TransformersModel(spec)
        if self._model.config.is_encoder_decoder:
            raise UserError(
                f"{spec.model_name_or_path} is an encoder-decoder model, so it cannot compute a text's likelihood."
            )

    def losses(self, texts: Sequence[str]) -> list[list[float]]:
        """Return each text's negative log-likelihood for every token after the first. No chat template is applied."""
        window = min(self._model.context_length or _MAX_TOKENS, _MAX_TOKENS)
        encoded = self._model.codec.encode_all(
            [text.encode(errors="replace").decode() for text in texts]
        )
        # A text that is longer than the window is split into pieces. They overlap by one token, so that every token
        # gets a loss.
        pieces = [
            (index, start, token_ids[start : start + window])
            for index, token_ids in enumerate(encoded)
            for start in range(0, len(token_ids) - 1, window - 1)
        ]
        pieces.sort(key=lambda piece: -len(piece[2]))
        losses_by_text = [[0.0] * max(0, len(token_ids) - 1) for token_ids in encoded]
        while pieces:
            batch_size = _MAX_TOKENS // len(pieces[0][2])
            batch, pieces = pieces[:batch_size], pieces[batch_size:]
            for (index, start, _), losses in zip(
                batch, self._compute_batch_losses([piece[2] for piece in batch]), strict=True
            ):
                losses_by_text[index][start : start + len(losses)] = losses
        return losses_by_text

    @torch.no_grad()
    @disable_cudnn_attention()
    def _compute_batch_losses(self, rows: list[list[int]]) -> list[list[float]]:
        hf_model = self._model.hf_model
        # Padding on the right is never attended to, so it needs no mask.
        token_ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(hf_model.device)
        logits = hf_model(token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False).logits
        return [
            cross_entropy(
                row_logits[: len(row) - 1].float(),
                row_ids[1 : len(row)].to(row_logits.device),
                reduction="none",
            ).tolist()
            for row, row_ids, row_logits in zip(rows, token_ids, logits, strict=True)
        ]
