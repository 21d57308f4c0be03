"""What a checkpoint's files say of its weights, read from their headers and without torch."""

import zipfile
from pathlib import Path

from harmbench.errors import UserError, is_installed
from harmbench.models.config import ModelSpec
from harmbench.models.sources import (
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    fetched_file,
    is_on_the_hub,
    local_file,
)
from harmbench.support.files import JsonObject, read_json

_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2}


def saved_config(spec: ModelSpec) -> JsonObject:
    """The model's config.json. Empty if that cannot be had."""
    config = read_json(path) if (path := fetched_file(spec, CONFIG)) else {}
    return config if isinstance(config, dict) else {}


def quantization_of(spec: ModelSpec) -> JsonObject:
    """How the saved weights are quantized. Empty if they are not."""
    config = saved_config(spec)
    return (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or {}
    )


def weight_files(spec: ModelSpec) -> list[Path]:
    """The files that hold the weights of a model or an adapter. Empty while the hub still has some of them."""
    first = next(filter(None, (local_file(spec, name) for name in (*WEIGHTS, *ADAPTER_WEIGHTS))), None)
    if not first or first.suffix != ".json":
        return [first] if first else []
    shards = [first.with_name(name) for name in sorted(set(_index(first)["weight_map"].values()))]
    if absent := [shard for shard in shards if not shard.is_file()]:
        if is_on_the_hub(spec):
            return []
        raise UserError(
            f"{absent[0]} is missing, though {first.name} lists it. Copy or download the model again."
        )
    return shards


def _index(path: Path) -> JsonObject:
    index = read_json(path)
    if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
        raise UserError(f"{path} has no weight_map. Copy or download the model again.")
    return index


def tensor_names(path: Path) -> list[str]:
    """The keys in one file of weights. Raises if the file is not whole."""
    if path.suffix != ".safetensors":
        import torch

        return list(torch.load(path, map_location="meta", weights_only=True))
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise UserError(f"{path} is cut off or damaged ({error}). Copy or download it again.") from None


def check_whole(spec: ModelSpec) -> None:
    """Raise if one of the files of weights on this machine is missing or cut off."""
    for path in weight_files(spec):
        if path.suffix == ".safetensors" and is_installed("safetensors"):
            tensor_names(path)


def has_headers(spec: ModelSpec) -> bool:
    """Whether the weights are on this machine, in a form that gives their shapes without being read."""
    files = weight_files(spec)
    return bool(files) and all(
        path.suffix == ".safetensors" or zipfile.is_zipfile(path) for path in files
    )


def loaded_bytes(spec: ModelSpec, dtype: str) -> float:
    """The memory that the weights take in that precision. 0 if that is not known."""
    saved = sum(path.stat().st_size for path in weight_files(spec))
    if not saved and (index := fetched_file(spec, "model.safetensors.index.json")):
        saved = _index(index).get("metadata", {}).get("total_size", 0)
    config = saved_config(spec)
    saved_as = config.get("dtype") or config.get("torch_dtype")
    if quantization_of(spec) or saved_as not in _BYTES_PER_WEIGHT or dtype not in _BYTES_PER_WEIGHT:
        return saved
    return saved * _BYTES_PER_WEIGHT[dtype] / _BYTES_PER_WEIGHT[saved_as]
