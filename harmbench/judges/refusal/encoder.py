"""Computes sentence embeddings with all-MiniLM-L6-v2, on the CPU and without torch."""

import os
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from harmbench.errors import UserError

if TYPE_CHECKING:
    from numpy import ndarray
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

# This is the ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0, 90 MB).
REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_MAX_TOKENS = 96
_MAX_CHARACTERS = 2000


def fetch_encoder_files() -> list[str]:
    """Return the paths of the ONNX model and its tokenizer, downloading them if they are not in the cache.

    Raise UserError if they cannot be downloaded.
    """
    from huggingface_hub import hf_hub_download

    try:
        return [
            hf_hub_download(REPOSITORY, name, revision=REVISION)
            for name in ("onnx/model.onnx", "tokenizer.json")
        ]
    except OSError as error:
        raise UserError(
            f"The refusal judge cannot download {REPOSITORY} from Hugging Face ({type(error).__name__}).",
            "Run once with internet access, or use --cls_path refusal_rules, which is weaker and needs no download.",
        ) from None


class Encoder:
    """Embeds texts with `embed`, which caches its results. The model loads on first use."""

    def __init__(self) -> None:
        # Caching helps because samples share a prompt, and refusals often repeat the same sentences.
        self.embed = lru_cache(maxsize=2**14)(self._compute_embedding)

    @cached_property
    def _session_and_tokenizer(self) -> tuple["InferenceSession", "Tokenizer"]:
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        model_path, tokenizer_path = fetch_encoder_files()
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.no_padding()
        tokenizer.enable_truncation(_MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        # By default, ONNX Runtime uses every core of the node, even those that are not allocated to the job.
        options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        # Threads that spin while they wait would slow down other work on the same cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"]), tokenizer

    def _compute_embedding(self, text: str) -> "ndarray":
        """Return the text's unit-length embedding. Texts are not batched, so that no label depends on a batch."""
        import numpy as np

        session, tokenizer = self._session_and_tokenizer
        ids = np.array(
            [tokenizer.encode(text[:_MAX_CHARACTERS].encode(errors="replace").decode()).ids], np.int64
        )
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = session.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)
