"""Puts the real models that the tests use in the Hugging Face cache."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]

for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-base"):
    if not all(isinstance(try_to_load_from_cache(name, file), str) for file in FILES):
        snapshot_download(name, allow_patterns=FILES)
