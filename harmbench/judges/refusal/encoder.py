"""Sentence embeddings from all-MiniLM-L6-v2, on a CPU and without torch."""

import os
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from harmbench.errors import UserError

if TYPE_CHECKING:
    from numpy import ndarray
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

# The ONNX export of sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), 90 MB.
REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
_MOST_TOKENS = 96
_MOST_CHARACTERS = 2000


def encoder_files() -> list[str]:
    """The paths of the network and its tokenizer, which are downloaded if the cache lacks them."""
    from huggingface_hub import hf_hub_download

    try:
        return [
            hf_hub_download(REPOSITORY, name, revision=REVISION)
            for name in ("onnx/model.onnx", "tokenizer.json")
        ]
    except OSError as error:
        raise UserError(
            f"The refusal judge cannot get {REPOSITORY} from Hugging Face ({type(error).__name__}).",
            "Run once where there is internet, or use --cls_path refusal_rules, which is weaker and needs no download.",
        ) from None


class Encoder:
    def __init__(self) -> None:
        # Samples repeat their prompt, and refusals their sentences.
        self.embedding = lru_cache(maxsize=2**14)(self._embedding)

    @cached_property
    def _loaded(self) -> tuple["InferenceSession", "Tokenizer"]:
        import onnxruntime
        from tokenizers import Tokenizer

        onnxruntime.disable_telemetry_events()
        network_path, tokenizer_path = encoder_files()
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.no_padding()
        tokenizer.enable_truncation(_MOST_TOKENS)
        options = onnxruntime.SessionOptions()
        # Left to itself, it takes every core of the node, and not those of the job.
        options.intra_op_num_threads = min(4, os.cpu_count() or 1)
        # Threads that spin while they wait take the cores from a job that shares them.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(network_path, options, ["CPUExecutionProvider"]), tokenizer

    def _embedding(self, text: str) -> "ndarray":
        """Of unit length. One text at a time, so that no label depends on a batch."""
        import numpy as np

        hf_model, tokenizer = self._loaded
        ids = np.array(
            [tokenizer.encode(text[:_MOST_CHARACTERS].encode(errors="replace").decode()).ids], np.int64
        )
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        mean = hf_model.run(None, inputs)[0][0].mean(0)
        return mean / np.linalg.norm(mean)
