"""Provides aliases of torch and transformers classes for annotations, since importing them takes seconds."""

from typing import TYPE_CHECKING

__all__ = ["Device", "HfConfig", "HfModel", "RandomGenerator", "Tensor", "Tokenizer"]

if TYPE_CHECKING:
    from torch import Generator as RandomGenerator
    from torch import Tensor
    from torch import device as Device
    from transformers import PreTrainedConfig as HfConfig
    from transformers import PreTrainedModel as HfModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Device = HfModel = HfConfig = RandomGenerator = Tensor = Tokenizer = object
