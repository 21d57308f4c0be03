"""Provides aliases of transformers classes for annotations, since importing the real classes takes seconds."""

from typing import TYPE_CHECKING

__all__ = ["HfConfig", "HfModel", "Tokenizer"]

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as HfConfig
    from transformers import PreTrainedModel as HfModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    HfModel = HfConfig = Tokenizer = object
