"""Two simulated GPUs. Every tensor stays on the CPU, and its storage is marked with the device that it would be on.

An operation that mixes devices raises, as it would on CUDA. Real kernels and real memory are not simulated.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MEMORY = 80 * 2**30
# These take tensors from any device.
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "is_set_to", "__set__", "backward"}
RealGenerator = torch.Generator


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.simulated_device = parse_device(device)
        return generator

    def __init__(self, device="cpu"):
        pass


def parse_device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def device_of(value):
    if isinstance(value, RealGenerator):
        return getattr(value, "simulated_device", CPU)
    return value.device if value.is_meta else getattr(value.untyped_storage(), "simulated_device", CPU)


def place(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            tensor.untyped_storage().simulated_device = device
    return result


def move(tensor, device, dtype):
    if device.type == "meta" or tensor.is_meta:
        return tensor.to("meta", dtype)
    return place(tensor.to(dtype or tensor.dtype, copy=device != device_of(tensor)), device)


class TwoGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        # For each device, how many matrix products it has computed.
        self.products = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self.read_attribute(func, args[0])
        if name in ("to", "cpu", "cuda"):
            return self.transfer(name, *args, **kwargs)
        if name == "__deepcopy__":
            return place(func(*args), device_of(args[0]))
        if name == "grad":
            inputs = tree_leaves(args[1])
            return tuple(map(place, func(*args, **kwargs), map(device_of, inputs)))
        if name in ("numpy", "__array__") and device_of(args[0]) != CPU:
            raise TypeError(f"cannot convert a tensor on {device_of(args[0])} to NumPy")
        if name in ("device", "_parse_to") and args and isinstance(args[0], int):
            return func(f"cuda:{args[0]}", *args[1:], **kwargs)
        if name in MAY_MIX or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.get("device") is None:
            device = self.common_device(name, args, kwargs)
        elif (device := parse_device(kwargs["device"])).type == "cuda":
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor") and isinstance(args[0], torch.Tensor):
            return move(args[0], device, kwargs.get("dtype"))
        if "generator" in kwargs and kwargs["generator"] is not None and device_of(kwargs["generator"]) != device:
            raise RuntimeError(f"{name} on {device} got a generator of {device_of(kwargs['generator'])}")
        self.products[str(device)] += name == "linear"
        return place(func(*args, **kwargs), device)

    def read_attribute(self, func, tensor):
        attribute, device = func.__self__.__name__, device_of(tensor)
        simulated = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device == CPU}
        return simulated[attribute] if attribute in simulated else place(func(tensor), device)

    def transfer(self, name, tensor, *args, **kwargs):
        if name != "to":
            return move(tensor, CPU if name == "cpu" else parse_device(args[0] if args else 0), None)
        device, dtype = device_of(tensor), None
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, torch.Tensor):
                device, dtype = device_of(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif value is not None and not isinstance(value, bool):
                device = parse_device(value)
        return move(tensor, device, dtype)

    def common_device(self, name, args, kwargs):
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        # CUDA accepts scalars from the CPU, and indices from the CPU.
        counted = [tensor for tensor in tensors if tensor.dim() or device_of(tensor) != CPU]
        if name in ("__getitem__", "__setitem__"):
            counted = [args[0], *(tensor for tensor in counted if device_of(tensor) != CPU)]
        devices = set(map(device_of, counted))
        if len(devices) > 1:
            raise RuntimeError(f"{name} got tensors on {' and '.join(sorted(map(str, devices)))}")
        return next(iter(devices), CPU)


@contextmanager
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    # The mode holds for one thread only.
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    monkeypatch.setattr(torch, "Generator", Generator)
    gpu = SimpleNamespace(total_memory=MEMORY, major=8, minor=0, name="Simulated GPU")
    results = {"is_available": True, "device_count": 2, "current_device": 0, "mem_get_info": (MEMORY, MEMORY)}
    results |= {"get_device_properties": gpu, "memory_reserved": 0, "memory_allocated": 0}
    results |= dict.fromkeys(["init", "_lazy_init", "synchronize", "is_current_stream_capturing"])
    for name, result in results.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result, **__: result)
    with TwoGpus() as mode:
        yield mode
