"""Both kinds of prefix tree give the logits of plain passes, and compute each shared prefix once."""

import random

import pytest
import torch
from tiny_checkpoints import count_tokens, random_model

from harmbench.models.batched_search import run_one
from harmbench.models.gradients.target_loss import LossQuery, TargetLoss
from harmbench.models.local.prefixes import tree as tree_module
from harmbench.models.local.prefixes.checkpointed import CheckpointedTree
from harmbench.models.local.prefixes.packed import PackedTree
from harmbench.models.local.prefixes.tree import count_distinct_tokens

SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CASES = {
    "packed, sliding window": (PackedTree, "gemma3_text", SLIDING),
    "packed, attention sinks": (PackedTree, "gpt_oss", SLIDING),
    "checkpointed, linear attention": (CheckpointedTree, "qwen3_5_text", HYBRID),
    "checkpointed, sliding window": (CheckpointedTree, "gemma3_text", SLIDING),
}


@pytest.fixture(params=CASES)
def case(request):
    tree_class, kind, settings = CASES[request.param]
    with torch.no_grad():
        yield tree_class, random_model(kind, max_position_embeddings=4096, **settings)


def tokens(length, seed):
    return tuple(random.Random(str(seed)).choices(range(8, 64), k=length))


def assert_plain(hf_model, logits, prompts):
    expected = torch.stack([hf_model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3)


def test_prompts_that_branch_anywhere_over_several_calls_get_the_plain_logits(case):
    tree_class, hf_model = case
    tree, source, seen = tree_class(hf_model), random.Random(0), [tokens(2, "first")]
    for call in range(4):
        for number in range(8):
            parent = source.choice(seen)
            ending = tokens(source.choice([0, 1, 7, 60, 130]), (call, number))
            seen.append(parent[: source.randint(2, len(parent))] + ending)
        prompts = source.choices(seen, k=10)
        assert_plain(hf_model, tree.compute_next_logits(prompts), prompts)


def test_a_conversation_reads_only_its_new_turn(case):
    tree_class, hf_model = case
    tree, computed = tree_class(hf_model), count_tokens(hf_model)
    prompts = [tokens(150, "system") + tokens(20 + row, row) for row in range(6)]
    for turn in range(3):
        prompts = [prompt + tokens(40 + 3 * row, (turn, row)) for row, prompt in enumerate(prompts)]
        logits = tree.compute_next_logits(prompts)
    assert sum(computed) <= 1.03 * count_distinct_tokens(prompts)
    assert_plain(hf_model, logits, prompts)


def test_prefixes_that_need_several_passes_get_the_plain_logits(case):
    tree_class, hf_model = case
    computed = count_tokens(hf_model)
    prompts = [tokens(300, row // 3) + tokens(200 + row, ("own", row)) for row in range(9)]
    logits = tree_class(hf_model).compute_next_logits(prompts)
    assert max(computed) < 1200 < sum(computed)
    assert_plain(hf_model, logits, prompts)


@pytest.mark.parametrize(("min_nodes", "expected"), [(0, 100), (1, 1)])
def test_a_tree_that_outgrows_its_memory_is_emptied(case, monkeypatch, min_nodes, expected):
    tree_class, hf_model = case
    monkeypatch.setattr(tree_module, "_MAX_BYTES_ON_CPU", 1000)
    tree, prompts = tree_class(hf_model, min_nodes), [tokens(100, 0)]
    tree.compute_next_logits(prompts)
    computed = count_tokens(hf_model)
    logits = tree.compute_next_logits(prompts)
    assert sum(computed) == expected
    assert_plain(hf_model, logits, prompts)


def test_a_pass_that_fails_leaves_no_half_computed_prefix(case):
    tree_class, hf_model = case
    tree, prompts = tree_class(hf_model), [tokens(50, 0) + tokens(9, row) for row in (1, 2)]

    def fail(*_):
        raise torch.OutOfMemoryError

    with hf_model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        tree.compute_next_logits(prompts)
    assert_plain(hf_model, tree.compute_next_logits(prompts), prompts)


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_5_text", HYBRID)])
def test_whole_prompts_share_prefixes_with_each_other_and_with_an_earlier_generation(kind, settings):
    hf_model = random_model(kind, max_position_embeddings=4096, **settings)
    engine, target = TargetLoss(hf_model), tokens(4, "target")
    run_one(engine.compute_losses(LossQuery((), (), target, (), [tokens(5, "trial")])))
    parents = [tokens(120, family) + tokens(60, (family, row)) for row in range(3) for family in range(4)]
    children = [parent[:120] + tokens(50, ("child", row)) for row, parent in enumerate(parents)]

    computed = count_tokens(hf_model)
    for prompts in (parents, children):
        losses = run_one(engine.compute_losses(LossQuery((), (), target, (), prompts)))
    assert sum(computed) <= 1.02 * count_distinct_tokens(prompt + target[:-1] for prompt in parents + children)
    in_full = run_one(TargetLoss(hf_model, False).compute_losses(LossQuery((), (), target, (), children)))
    torch.testing.assert_close(losses, in_full)
