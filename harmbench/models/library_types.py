"""Names for transformers' classes in annotations. Importing the classes themselves would take seconds."""

from typing import TYPE_CHECKING

__all__ = ["HfConfig", "HfModel", "Tokenizer"]

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as HfConfig
    from transformers import PreTrainedModel as HfModel
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    HfModel = HfConfig = Tokenizer = object
