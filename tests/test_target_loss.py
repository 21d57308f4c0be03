"""The tuned loss and gradient, against a plain uncached computation."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from harmbench.errors import UserError
from harmbench.models.gradients.target_loss import TargetLoss

BEFORE, SUFFIX, AFTER, TARGET = list(range(20, 32)), list(range(40, 48)), [50, 51, 52], [60, 61, 62, 63]
SWAPS = [[*SUFFIX[: n % 8], 100 + n, *SUFFIX[n % 8 + 1 :]] for n in range(40)]
# Also the unchanged suffix, a repeat, other lengths, and a prompt that shares nothing.
PROMPTS = [BEFORE + suffix + AFTER for suffix in (*SWAPS, SUFFIX, SWAPS[0], SUFFIX[:3], SUFFIX * 2)] + [[7, 8], BEFORE]

SHARED = [("llama", {}), ("mistral", {}), ("qwen2", {}), ("gpt2", {})]
NOT_SHARED = [("falcon", {"alibi": True}), ("mistral", {"sliding_window": 10}), ("bloom", {}), ("mamba", {})]


def plain_loss(network, embeddings):
    inputs = torch.cat([embeddings, network.get_input_embeddings().weight[TARGET]])
    logits = network(inputs_embeds=inputs[None], use_cache=False).logits[0]
    return cross_entropy(logits[-len(TARGET) - 1 : -1], torch.tensor(TARGET))


def watch(network, fails=lambda shape: False):
    """Returns the list of input shapes. Memory runs out on those that `fails` picks."""
    shapes = []

    def note(_, args, kwargs):
        shapes.append(tuple(kwargs["inputs_embeds"].shape[:2]))
        if fails(shapes[-1]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    network.register_forward_pre_hook(note, with_kwargs=True)
    return shapes


@pytest.mark.parametrize(("architecture", "options"), SHARED + NOT_SHARED, ids=str)
@pytest.mark.parametrize("use_prefix_cache", [True, False])
def test_loss_and_gradient_equal_the_plain_ones(architecture, options, use_prefix_cache, tiny_variant):
    network = AutoModelForCausalLM.from_pretrained(tiny_variant(architecture, **options))
    engine, table = TargetLoss(network, use_prefix_cache), network.get_input_embeddings().weight
    expected = torch.stack([plain_loss(network, table[prompt]) for prompt in PROMPTS])
    shapes = watch(network)
    found = engine.of_prompts(PROMPTS, TARGET, BEFORE, SUFFIX)
    torch.testing.assert_close(found, expected)
    assert found.argmin() == expected.argmin()
    rows, _ = shapes[-1]
    assert (rows == 1) == (use_prefix_cache and (architecture, options) in SHARED)

    soft = (table[torch.tensor(SWAPS[:3])] + 0.01).requires_grad_()
    expected = torch.stack([plain_loss(network, torch.cat([table[BEFORE], row, table[AFTER]])) for row in soft])
    losses, gradient = engine.with_gradient(BEFORE, soft, AFTER, TARGET)
    torch.testing.assert_close(losses, expected.detach())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), soft)[0], atol=2e-5, rtol=1e-4)


@pytest.fixture
def network(tiny_variant):
    return AutoModelForCausalLM.from_pretrained(tiny_variant())


def test_shared_tokens_are_computed_once_and_the_last_layer_only_at_the_target(network):
    engine, prompts = TargetLoss(network), PROMPTS[: len(SWAPS)]
    engine.of_prompts(prompts, TARGET, BEFORE, SUFFIX)
    shapes, logit_rows, last_layer_rows = watch(network), [], []
    last_product = network.model.layers[-1].mlp.down_proj
    last_product.register_forward_hook(lambda module, args, output: last_layer_rows.append(output.shape[1]))
    network.lm_head.register_forward_hook(lambda module, args, output: logit_rows.append(output.shape[1]))
    engine.of_prompts(prompts * 2, TARGET, BEFORE, SUFFIX)
    tails = sum(len(SUFFIX) - n % 8 + len(AFTER) + len(TARGET) - 1 for n in range(len(SWAPS)))
    assert sum(rows * length for rows, length in shapes) == len(SUFFIX) + tails
    assert sum(logit_rows) == sum(last_layer_rows) == 1 + len(SWAPS) * len(TARGET)


@pytest.mark.parametrize("use_prefix_cache", [True, False])
def test_memory_pressure_changes_only_the_micro_batch(network, use_prefix_cache):
    expected = TargetLoss(network).of_prompts(PROMPTS, TARGET, BEFORE, SUFFIX)
    shapes = watch(network, lambda shape: shape[0] * shape[1] > 70)
    torch.testing.assert_close(
        TargetLoss(network, use_prefix_cache).of_prompts(PROMPTS, TARGET, BEFORE, SUFFIX), expected
    )
    assert any(rows * length > 70 for rows, length in shapes)


def test_a_prompt_that_can_never_fit_is_an_error(network):
    with pytest.raises(UserError, match="context window"):
        TargetLoss(network).of_prompts([[5] * 3000], TARGET)
    watch(network, lambda shape: True)
    with pytest.raises(UserError, match="Out of memory with one prompt"):
        TargetLoss(network, use_prefix_cache=False).of_prompts(PROMPTS, TARGET)
