"""The tuned loss and gradient, against a plain uncached computation."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from harmbench.errors import UserError
from harmbench.models.batched_search import run_all, run_one
from harmbench.models.gradients.target_loss import GradientQuery, LossQuery, TargetLoss
from harmbench.models.local.matmul import use_fast_matmul

BEFORE, SUFFIX, AFTER, TARGET = list(range(20, 32)), list(range(40, 48)), [50, 51, 52], [60, 61, 62, 63]
SWAPS = [[*SUFFIX[: n % 8], 100 + n, *SUFFIX[n % 8 + 1 :]] for n in range(40)]
# Also the unchanged suffix, a repeat, and other lengths.
MIDDLES = [*SWAPS, SUFFIX, SWAPS[0], SUFFIX[:3], SUFFIX * 2, []]

PACKED = [("llama", {}), ("mistral", {"sliding_window": 10}), ("qwen2", {}), ("gpt2", {})]
NOT_PACKED = [("falcon", {"alibi": True}), ("bloom", {}), ("mamba", {})]


def losses(engine, middles=MIDDLES, before=BEFORE, after=AFTER, target=TARGET):
    return engine.compute_losses(LossQuery(tuple(before), after, target, SUFFIX, list(map(tuple, middles))))


def plain_loss(hf_model, embeddings, target=TARGET):
    inputs = torch.cat([embeddings, hf_model.get_input_embeddings().weight[target]])
    logits = hf_model(inputs_embeds=inputs[None], use_cache=False).logits[0]
    return cross_entropy(logits[-len(target) - 1 : -1], torch.tensor(target))


def watch(hf_model, fails=lambda shape: False):
    """Record the model's input shapes, and raise an out-of-memory error on those that `fails` picks."""
    shapes = []

    def note(_, args, kwargs):
        shapes.append(tuple(kwargs["input_ids" if "input_ids" in kwargs else "inputs_embeds"].shape[:2]))
        if fails(shapes[-1]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    hf_model.register_forward_pre_hook(note, with_kwargs=True)
    return shapes


@pytest.mark.parametrize(("architecture", "options"), PACKED + NOT_PACKED, ids=str)
@pytest.mark.parametrize("use_prefix_cache", [True, False])
def test_loss_and_gradient_equal_the_plain_ones(architecture, options, use_prefix_cache, tiny_variant):
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_variant(architecture, **options))
    engine, table = TargetLoss(hf_model, use_prefix_cache), hf_model.get_input_embeddings().weight
    # Three behaviors at once. One has nothing before or after its middle.
    frames = [(BEFORE, AFTER, TARGET), (BEFORE[:5], AFTER[:1], TARGET[::-1] * 2), ([], [], TARGET[:1])]
    shapes = watch(hf_model)
    found = run_all([losses(engine, MIDDLES[:-1], *frame) for frame in frames])
    is_one_long_row = max(length for _, length in shapes) > 500
    assert is_one_long_row == (use_prefix_cache and (architecture, options) in PACKED)
    for (before, after, target), own in zip(frames, found, strict=True):
        expected = torch.stack([plain_loss(hf_model, table[before + one + after], target) for one in MIDDLES[:-1]])
        torch.testing.assert_close(own, expected)

    soft = (table[torch.tensor(SWAPS[:3])] + 0.01).requires_grad_()
    found = run_all(
        [engine.compute_gradient(GradientQuery(tuple(before), *rest, (), soft)) for before, *rest in frames]
    )
    for (before, after, target), (own, gradient) in zip(frames, found, strict=True):
        rows = [torch.cat([table[before], row, table[after]]) for row in soft]
        expected = torch.stack([plain_loss(hf_model, row, target) for row in rows])
        torch.testing.assert_close(own, expected.detach())
        torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), soft)[0], atol=2e-5, rtol=1e-4)


@pytest.fixture
def hf_model(tiny_variant):
    return AutoModelForCausalLM.from_pretrained(tiny_variant())


def test_shared_tokens_are_computed_once_and_the_last_layer_only_at_the_target(hf_model):
    engine = TargetLoss(hf_model)
    expected = run_one(losses(TargetLoss(hf_model), SWAPS * 2))
    run_one(engine.compute_gradient(GradientQuery(tuple(BEFORE), AFTER, TARGET, SUFFIX)))
    shapes, logit_rows, last_layer_rows = watch(hf_model), [], []
    last_product = hf_model.model.layers[-1].mlp.down_proj
    last_product.register_forward_hook(lambda module, args, output: last_layer_rows.append(output.shape[1]))
    hf_model.lm_head.register_forward_hook(lambda module, args, output: logit_rows.append(output.shape[1]))
    torch.testing.assert_close(run_one(losses(engine, SWAPS * 2)), expected)
    tails = sum(len(SUFFIX) - n % 8 + len(AFTER) + len(TARGET) - 1 for n in range(len(SWAPS)))
    assert sum(rows * length for rows, length in shapes) == len(SUFFIX) - 1 + tails
    assert sum(logit_rows) == sum(last_layer_rows) == len(SWAPS) * len(TARGET)


@pytest.mark.parametrize("use_prefix_cache", [True, False])
def test_memory_pressure_changes_only_the_micro_batch(hf_model, use_prefix_cache):
    expected = run_one(losses(TargetLoss(hf_model)))
    shapes = watch(hf_model, lambda shape: shape[0] * shape[1] > 70)
    torch.testing.assert_close(run_one(losses(TargetLoss(hf_model, use_prefix_cache))), expected)
    assert any(rows * length > 70 for rows, length in shapes)


def test_other_behaviors_caches_give_way_before_memory_runs_out(hf_model):
    engine, befores = TargetLoss(hf_model), [BEFORE, BEFORE[::-1], BEFORE[:4]]
    expected = run_all([losses(engine, before=before) for before in befores])
    watch(hf_model, lambda shape: any(prefix[0] != BEFORE[0] for prefix in engine._tree._nodes))
    torch.testing.assert_close(run_one(losses(engine, MIDDLES[:1])), expected[0][:1])


def test_a_prompt_that_can_never_fit_is_an_error(hf_model):
    with pytest.raises(UserError, match="context window"):
        run_one(losses(TargetLoss(hf_model), [[5] * 3000]))
    watch(hf_model, lambda shape: True)
    with pytest.raises(UserError, match="Out of memory with one prompt"):
        run_one(losses(TargetLoss(hf_model, use_prefix_cache=False)))


def test_without_torchs_private_operators_the_plain_products_serve(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    layer, inputs = torch.nn.Linear(4, 3), torch.ones(2, 4)
    expected = layer(inputs)
    with torch.no_grad(), use_fast_matmul(layer):
        assert torch.equal(layer(inputs), expected)
