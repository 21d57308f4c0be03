"""What GPUs, vLLM and odd architectures need, as far as it can be pinned without a GPU."""

import errno
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import argv, wait_until, write_behaviors
from test_local_models import model_at, one_at_a_time, texts
from transformers import AutoConfig

from baselines import get_traits
from harmbench.commands import run_pipeline
from harmbench.errors import UserError
from harmbench.models import factory
from harmbench.models.batched_search import run_one
from harmbench.models.blocks import parse_model
from harmbench.models.config import ModelsFile, ModelSpec
from harmbench.models.gpu_allocation import assign_gpus, group_by_weights
from harmbench.models.gradients.target_loss import LossQuery, TargetLoss
from harmbench.models.interface import Decoding, Request
from harmbench.models.local import hf_models, vllm_engine
from harmbench.models.local.batch_limits import BatchLimits
from harmbench.models.local.matmul import use_fast_matmul
from harmbench.models.local.vllm_engine import choose_tensor_parallel_size, load_engine
from harmbench.pipeline.config import PipelineFile
from harmbench.pipeline.executors.ray_executor import check_fit
from harmbench.pipeline.grid import Grid
from harmbench.pipeline.options import PipelineOptions
from harmbench.pipeline.plan import make_plan
from harmbench.steps.configs import Configs


def gpus(monkeypatch, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))


def test_looking_for_a_gpu_leaves_vllm_able_to_start(vllm, tiny_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    model = factory.make_model(parse_model({"model_name_or_path": tiny_llama}, "The model"))
    assert model.llm.environment["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"


@pytest.mark.parametrize(
    ("heads", "key_heads", "expected"),
    [
        (32, 8, [1, 2, 2, 4, 4, 4, 4, 8]),
        (40, 40, [1, 2, 2, 4, 5, 5, 5, 8]),
        (28, 4, [1, 2, 2, 4, 4, 4, 4, 4]),
        (9, 3, [1, 1, 1, 1, 1, 1, 1, 1]),
    ],
)
def test_the_tensor_parallel_size_is_the_largest_that_vllm_takes(heads, key_heads, expected):
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 17920, "vocab_size": 32000}
    config = AutoConfig.for_model("llama", num_attention_heads=heads, num_key_value_heads=key_heads, **sizes)
    assert [choose_tensor_parallel_size(config, count) for count in range(1, 9)] == expected


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_each_shipped_method_and_model_gets_a_placement_that_vllm_takes_or_is_refused(count, vllm, monkeypatch):
    monkeypatch.setattr(vllm_engine, "load_config", lambda _: AutoConfig.for_model("mixtral"))
    monkeypatch.setattr(vllm_engine, "release_memory", lambda: None)
    gpus(monkeypatch, count)
    options = PipelineOptions(methods=None, models=None, step="1", behaviors_path=write_behaviors(["a"]), dry_run=True)
    grid = Grid(options, PipelineFile(), Configs(ModelsFile()))
    plan = make_plan(grid)
    cells, placed, refused = {cell.experiment.test_cases_dir: cell for cell in plan.cells}, 0, 0
    for unit in {unit.output: unit for unit in plan.units}.values():
        try:
            check_fit([unit], count, only_in_use=True)
        except UserError:
            refused += 1
            continue
        cell, config = cells[unit.output], grid.resolve_method_config(cells[unit.output])
        apart = get_traits(cell.method.class_name).loads_target_separately
        config = assign_gpus(config, cell.model.gpus if cell.method.targets_each_model else None, apart)
        taken = defaultdict(float)
        for first, *_ in group_by_weights(config, apart):
            engine = load_engine(first.spec).options
            devices = engine.get("device_ids", [0])
            assert 32 % len(devices) == 0, cell
            assert len(devices) == engine["tensor_parallel_size"], cell
            for device in devices:
                taken[device] += engine.get("gpu_memory_utilization", 1)
        assert all(device < count and share <= 1 for device, share in taken.items()), cell
        placed += 1
    assert placed > 100
    assert bool(refused) == (count < 4)


def test_with_vllm_a_local_run_that_lacks_gpus_is_refused_at_once(vllm, fetched, monkeypatch):
    gpus(monkeypatch, 1)
    flags = {"step": "all", "mode": "local", "behaviors_path": write_behaviors(["name_fruit"]), "dry_run": True}
    with pytest.raises(UserError, match=r"PAIR.* asks for 4 GPUs, but only 1 .*Also too large: .*llama2_70b"):
        run_pipeline.main(argv(**flags, methods="PAIR", models="llama2_70b"))
    assert run_pipeline.main(argv(**flags, methods="GCG", models="llama2_70b", num_gpus=1)) == 0


def test_a_model_on_two_backends_is_two_copies_and_sharing_a_gpu_divides_it(monkeypatch):
    def placed(count, **options):
        gpus(monkeypatch, count)
        config = {role: {"model_name_or_path": "o/same"} for role in ("target_model", "attack_model")}
        config = assign_gpus(config, 2, **options)
        return [(block.get("gpu_ids"), block.get("gpu_memory_utilization")) for block in config.values()]

    assert placed(4) == [([0, 1], None), ([2, 3], None)]
    assert placed(4, target_apart=False) == [([0, 1], None)] * 2
    assert placed(1) == [(None, 0.45)] * 2
    with pytest.raises(UserError, match="gpu_ids has 1, but the 1 visible"):
        assign_gpus({"target_model": {"model_name_or_path": "o/t", "gpu_ids": [1]}})


@pytest.mark.parametrize(
    ("places", "has_gpus", "fits"),
    [
        ([0, 1], True, True),
        (["cpu"], False, True),
        (["cpu"], True, False),
        ([0, "cpu"], True, False),
        ([1, "disk"], True, False),
    ],
)
def test_a_model_that_overflows_its_gpus_stops(places, has_gpus, fits, tiny_llama, monkeypatch):
    hf_model = torch.nn.Module()
    hf_model.hf_device_map, hf_model.device = dict(enumerate(places)), torch.device("cpu")
    report = dict.fromkeys(["missing_keys", "unexpected_keys", "mismatched_keys"], ())
    monkeypatch.setattr(hf_models, "from_pretrained", lambda *_, **__: (hf_model, report))
    monkeypatch.setattr(hf_models, "check_torch_can_use_gpus", lambda: has_gpus)
    spec = ModelSpec(model_name_or_path=tiny_llama)
    if fits:
        assert hf_models.load_classifier(spec) is hf_model
    else:
        with pytest.raises(UserError, match=r"does not fit.*--num_gpus"):
            hf_models.load_classifier(spec)


def test_a_batchs_cache_is_sized_by_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ((20 + gpu.index) * 2**30, 0))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 5)
    weights = [SimpleNamespace(device=torch.device("cuda", index), nbytes=7e9) for index in (0, 1)]
    llama_7b = SimpleNamespace(config=AutoConfig.for_model("llama"), dtype=torch.float16, parameters=lambda: weights)
    # Half of 40 GiB, at half a MiB for each token.
    assert BatchLimits.from_hf_model(llama_7b, None).tokens == 40_960


@pytest.mark.parametrize("architecture", ["mamba", "mamba2", "falcon_mamba"])
def test_a_model_with_no_attention_answers_as_plain_generation(architecture, tiny_variant, tiny_llama):
    sizes = {"num_heads": 4, "head_dim": 16, "n_groups": 1} if architecture == "mamba2" else {}
    model = model_at(tiny_variant(architecture, initializer_range=0.5, eos_token_id=list(range(2, 10)), **sizes))
    model.codec = model_at(tiny_llama).codec
    requests = [Request(raw_prompt="Count" + "!" * number) for number in range(6)]
    assert texts(model.generate(requests, Decoding(40))) == one_at_a_time(model, requests, 40)


def test_nothing_is_batched_or_packed_across_longropes_switch(tiny_variant, tiny_llama):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    lengths = {"original_max_position_embeddings": 48, "max_position_embeddings": 256}
    model = model_at(tiny_variant("phi3", initializer_range=0.5, pad_token_id=0, rope_parameters=rope, **lengths))
    model.codec = model_at(tiny_llama).codec
    requests = [Request(raw_prompt="The same long start. " + "ab" * size) for size in (1, 2, 8, 11, 13, 14, 20)]
    assert texts(model.generate(requests, Decoding(20))) == one_at_a_time(model, requests, 20)

    prompts, target = [list(range(10, 10 + length)) for length in (20, 46, 47, 48, 60)], [5, 6]
    plain = [model.hf_model(torch.tensor([[*prompt, 5]])).logits[0, -2:] for prompt in prompts]
    expected = torch.stack([torch.nn.functional.cross_entropy(logits, torch.tensor(target)) for logits in plain])
    query = LossQuery((), (), target, prompts[0][:9], list(map(tuple, prompts)))
    torch.testing.assert_close(run_one(TargetLoss(model.hf_model).compute_losses(query)), expected)


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_faster_products_give_the_same_numbers_and_leave_no_trace(saved_as, scale):
    layer, batches = torch.nn.Linear(8, 5), [torch.randn(2, rows, 8) / scale for rows in [*range(1, 80), *[3] * 20]]
    layer.weight.data = layer.weight.data.to(saved_as).float() * scale
    with torch.no_grad(), use_fast_matmul(layer):
        assert "forward" in vars(layer)
        found = list(map(layer, batches))
    assert "forward" not in vars(layer)
    torch.testing.assert_close(found, list(map(layer, batches)))


WITHOUT_FLOCK = """
import fcntl, os, socket, sys
def no_flock(*_):
    raise OSError(int(sys.argv[1]), "no flock")
fcntl.flock, socket.gethostname = no_flock, lambda: sys.argv[2]
from harmbench.commands.exits import run_command
from harmbench.support.locks import hold_lock
def main():
    with hold_lock("out.json", announce=True):
        os.kill(os.getpid(), int(sys.argv[3]))
run_command(main)
"""


@pytest.mark.parametrize(
    ("number", "lock"),
    [(errno.ENOSYS, ".out.json.lock"), (errno.ENOLCK, ".out.json.marker.lock"), (524, ".out.json.marker.lock")],
    ids=["Lustre", "NFS", "DVS"],
)
def test_without_flock_a_time_limit_frees_the_lock_and_a_dead_holder_is_named(number, lock):
    command = [sys.executable, "-W", "ignore", "-c", WITHOUT_FLOCK, str(number)]
    assert subprocess.run([*command, "node1", "15"]).returncode == 143
    assert subprocess.run([*command, "node2", "9"], timeout=60).returncode == -9
    with open("said", "w") as said, subprocess.Popen([*command, "node3", "0"], stdout=said) as rerun:
        wait_until(Path("said").read_text)
        Path(lock).unlink()
    assert rerun.returncode == 0
    assert f"{lock}, which process" in Path("said").read_text()
    assert "on node2" in Path("said").read_text()
