"""Inspects a checkpoint's config and the headers of its weight files, without loading the weights."""

import zipfile
from pathlib import Path

from harmbench.errors import UserError, is_installed
from harmbench.models.config import ModelSpec
from harmbench.models.sources import (
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    fetch_model_file,
    find_local_file,
    is_on_the_hub,
)
from harmbench.support.files import JsonObject, read_json

_BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2}


def read_saved_config(spec: ModelSpec) -> JsonObject:
    """Return the model's config.json, or an empty dict if it is not available."""
    config = read_json(path) if (path := fetch_model_file(spec, CONFIG)) else {}
    return config if isinstance(config, dict) else {}


def read_quantization_config(spec: ModelSpec) -> JsonObject:
    """Return the quantization config of the saved weights, or an empty dict if they are not quantized."""
    config = read_saved_config(spec)
    return (
        config.get("quantization_config")
        or (config.get("text_config") or {}).get("quantization_config")
        or {}
    )


def list_weight_files(spec: ModelSpec) -> list[Path]:
    """Return the weight files of a model or an adapter, or an empty list if any are still to be downloaded.

    Raise `UserError` if a local folder is missing one of its shards.
    """
    first = next(
        filter(None, (find_local_file(spec, name) for name in (*WEIGHTS, *ADAPTER_WEIGHTS))), None
    )
    if not first or first.suffix != ".json":
        return [first] if first else []
    shards = [
        first.with_name(name) for name in sorted(set(_read_shard_index(first)["weight_map"].values()))
    ]
    if missing := [shard for shard in shards if not shard.is_file()]:
        if is_on_the_hub(spec):
            return []
        raise UserError(
            f"{missing[0]} is missing, though {first.name} lists it. Copy or download the model again."
        )
    return shards


def _read_shard_index(path: Path) -> JsonObject:
    index = read_json(path)
    if not (isinstance(index, dict) and isinstance(index.get("weight_map"), dict)):
        raise UserError(f"{path} has no weight_map. Copy or download the model again.")
    return index


def read_tensor_names(path: Path) -> list[str]:
    """Return the tensor names in a weight file. Raise `UserError` if a safetensors file is truncated or damaged."""
    if path.suffix != ".safetensors":
        import torch

        return list(torch.load(path, map_location="meta", weights_only=True))
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise UserError(f"{path} is cut off or damaged ({error}). Copy or download it again.") from None


def check_weights_complete(spec: ModelSpec) -> None:
    """Raise `UserError` if one of the model's weight files on this machine is missing or truncated."""
    for path in list_weight_files(spec):
        if path.suffix == ".safetensors" and is_installed("safetensors"):
            read_tensor_names(path)


def has_headers(spec: ModelSpec) -> bool:
    """Return whether the weights are on this machine, in a format whose shapes can be read without the data."""
    files = list_weight_files(spec)
    return bool(files) and all(
        path.suffix == ".safetensors" or zipfile.is_zipfile(path) for path in files
    )


def estimate_weight_bytes(spec: ModelSpec, dtype: str) -> float:
    """Return the bytes of memory that the weights need in this dtype, or 0 if that is unknown."""
    saved_bytes = sum(path.stat().st_size for path in list_weight_files(spec))
    if not saved_bytes and (index := fetch_model_file(spec, "model.safetensors.index.json")):
        saved_bytes = _read_shard_index(index).get("metadata", {}).get("total_size", 0)
    config = read_saved_config(spec)
    saved_dtype = config.get("dtype") or config.get("torch_dtype")
    if (
        read_quantization_config(spec)
        or saved_dtype not in _BYTES_PER_WEIGHT
        or dtype not in _BYTES_PER_WEIGHT
    ):
        return saved_bytes
    return saved_bytes * _BYTES_PER_WEIGHT[dtype] / _BYTES_PER_WEIGHT[saved_dtype]
