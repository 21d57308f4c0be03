"""Puts the real models that the tests use in the Hugging Face cache."""

from huggingface_hub import snapshot_download, try_to_load_from_cache

from harmbench.judges.refusal.encoder import fetch_encoder_files

COMMON = ["config.json", "model.safetensors", "tokenizer_config.json"]
GENERATIVE = [*COMMON, "generation_config.json", "tokenizer.json"]
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": GENERATIVE,
    "google/flan-t5-base": GENERATIVE,
    "HuggingFaceTB/SmolVLM-256M-Instruct": [
        *GENERATIVE,
        *("chat_template.json", "preprocessor_config.json", "processor_config.json"),
    ],
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": [*COMMON, "vocab.txt"],
}

for name, files in MODELS.items():
    if not all(isinstance(try_to_load_from_cache(name, file), str) for file in files):
        snapshot_download(name, allow_patterns=files)
fetch_encoder_files()
