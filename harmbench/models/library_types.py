"""Names for transformers' classes in annotations. Importing the classes themselves would take seconds."""

from typing import TYPE_CHECKING

__all__ = ["Network", "NetworkConfig", "Tokenizer"]

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as NetworkConfig
    from transformers import PreTrainedModel as Network
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Network = NetworkConfig = Tokenizer = object
