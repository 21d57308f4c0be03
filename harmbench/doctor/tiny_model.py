"""Creates a tiny model with random weights, so that the checks need no download."""


def save_tiny_model(folder: str) -> str:
    """Save a tiny Llama with a byte-level tokenizer, and return its folder.

    Its attention heads have a size that vLLM's kernels support.
    """
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    byte_tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    byte_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    byte_tokenizer.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    disable_progress_bar()
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = LlamaConfig(
        vocab_size=len(tokens), max_position_embeddings=256, initializer_range=0.05, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder
