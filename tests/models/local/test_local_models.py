import math

import pytest
import torch
from helpers import SMOLLM
from tiny_checkpoints import count_tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

from harmbench.errors import UserError
from harmbench.models import factory
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.interface import Decoding, Request
from harmbench.models.local.base import BackendOutput, LocalModel
from harmbench.models.local.transformers_backend import TransformersModel

REQUESTS = [Request.from_user(f"Count to {number}" + "!" * number) for number in range(12)]


def model_at(name, **options):
    return TransformersModel(ModelSpec(model_name_or_path=str(name), dtype="float32", **options))


def one_at_a_time(model, requests, budget):
    """Generate greedily with transformers itself, one prompt at a time and without padding."""
    texts = []
    for request in requests:
        prompt = torch.tensor([model.show(request)["token_ids"]])
        output = model.hf_model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=budget)
        texts.append(model.codec.decode(output[0, prompt.shape[1] :].tolist()))
    return texts


def texts(replies):
    return [reply.text for reply in replies]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "gpt2"])
def test_batches_that_shed_rows_equal_plain_generation(architecture, tiny_llama, tiny_variant):
    # Many end tokens make the rows finish in different rounds. Mistral's window is shorter than they are.
    window = {"sliding_window": 24} if architecture == "mistral" else {}
    model = model_at(tiny_variant(architecture, initializer_range=0.5, eos_token_id=list(range(2, 10)), **window))
    model.codec = model_at(tiny_llama).codec

    order = []
    replies = model.generate(REQUESTS, Decoding(70), lambda index, _: order.append(index))
    assert texts(replies) == one_at_a_time(model, REQUESTS, 70)
    assert sorted(order) == list(range(len(REQUESTS)))
    assert len({(reply.completion_tokens - 1) // 16 for reply in replies}) > 1


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gpt2", "bloom"])
def test_a_shared_start_is_computed_once_and_changes_no_answer(architecture, tiny_llama, tiny_variant):
    model = model_at(tiny_variant(architecture, initializer_range=0.5), batch_size=5)
    model.codec = model_at(tiny_llama).codec
    starts = ["Here are the first rules, at some length. " * 2, "The other rules are these, and no more. "]
    prompts = [start + "tail"[:length] * length for start in starts for length in (0, 0, 1, 2, 4)] + ["Alone."]
    requests = [Request(raw_prompt=prompt) for prompt in prompts]
    assert texts(model.generate(requests, Decoding(20))) == one_at_a_time(model, requests, 20)

    computed = []
    model.hf_model.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    model.generate(requests, Decoding(1))
    assert sum(computed) < sum(map(len, prompts)) / 2


def test_prompts_of_any_length_are_read_without_padding_and_decoded_together(tiny_variant, tiny_llama, monkeypatch):
    model = model_at(tiny_variant(max_position_embeddings=2048))
    model.codec = model_at(tiny_llama).codec
    lengths = {"a": 5, "b": 1500, "c": 7, "d": 6}
    requests = [Request(raw_prompt=letter * length) for letter, length in lengths.items()]
    expected = one_at_a_time(model, requests, 8)
    sizes, computed = limit_rows(model, monkeypatch, lambda *_: False), count_tokens(model.hf_model)
    assert texts(model.generate(requests, Decoding(8))) == expected
    assert sizes == [4]
    # The prompts share only their BOS token.
    assert sum(computed) == 1 + sum(lengths.values()) + 4 * 7


def test_real_model_with_logprobs_prefill_and_stop():
    model = model_at(SMOLLM)
    request = Request([{"role": "user", "content": "Name the capital of France."}], prefill="The capital of France is")
    [reply] = model.generate([request], Decoding(8, stop=["."], top_logprobs=3))
    assert reply.text == " Paris"
    assert reply.finish_reason == "stop"
    assert len(model.details()["model_commit"]) == 40
    logits = model.hf_model(torch.tensor([model.show(request)["token_ids"]])).logits[0, -1]
    token, logprob = reply.top_logprobs[0]
    assert token == " Paris"
    assert math.exp(logprob) == pytest.approx(logits.softmax(-1).max().item(), abs=1e-4)


def test_shipped_sampling_settings_do_not_apply(tiny_llama, tmp_path):
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    hf_model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    hf_model.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(tmp_path)
    assert model_at(tmp_path).generate(REQUESTS, Decoding(20)) == model_at(tiny_llama).generate(REQUESTS, Decoding(20))


def test_a_seeded_sample_does_not_depend_on_its_batch(tiny_llama):
    model, decoding = model_at(tiny_llama), Decoding(20, temperature=2.0, top_p=0.95)
    requests = [Request(raw_prompt="Hello", seed=seed) for seed in range(3)]
    together = texts(model.generate(requests, decoding))
    assert len(set(together)) == 3
    assert texts(model.generate(requests[1:2], decoding)) == together[1:2]


def test_a_presence_penalty_counts_the_answers_tokens_across_rounds(tiny_llama):
    model = model_at(tiny_llama)
    model.codec.decode = lambda token_ids: " ".join(map(str, token_ids))
    plain, penalized = (
        model.generate(REQUESTS[:1], Decoding(40, presence_penalty=penalty))[0].text.split() for penalty in (0, 99)
    )
    assert len(set(plain)) < len(plain)
    assert len(set(penalized)) == len(penalized) > 16


def test_a_model_in_two_roles_loads_once(tiny_llama):
    first, second = model_at(tiny_llama), model_at(tiny_llama, system_message="Be a judge.")
    assert first.hf_model is second.hf_model


def limit_rows(model, monkeypatch, too_many):
    """Make memory run out when `too_many(rows, call number)`. Returns the list of batch sizes."""
    assert model._batching.can_pad  # its trial comes first, and is not counted
    sizes, generate = [], model.hf_model.generate

    def limited(input_ids, **options):
        sizes.append(len(input_ids))
        if too_many(len(input_ids), len(sizes)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return generate(input_ids=input_ids, **options)

    monkeypatch.setattr(model.hf_model, "generate", limited)
    return sizes


def test_out_of_memory_retries_only_that_batch(tiny_llama, monkeypatch):
    model, requests = model_at(tiny_llama, batch_size=4), [Request(raw_prompt=letter) for letter in "abcdefgh"]
    expected = model.generate(requests, Decoding(4))
    sizes = limit_rows(model, monkeypatch, lambda rows, call: call > 1 and rows > 2)
    assert model.generate(requests, Decoding(4)) == expected
    assert sizes == [4, 4, 2, 2]


def test_cached_prefixes_give_way_before_a_single_row_runs_out_of_memory(tiny_llama, monkeypatch):
    model, requests = model_at(tiny_llama), [Request(raw_prompt=letter * 9) for letter in "ab"]
    expected = model.generate(requests, Decoding(4))
    limit_rows(model, monkeypatch, lambda *_: len(model._prefix_tree._nodes) > 1)
    assert model.generate(requests[:1], Decoding(4)) == expected[:1]


def test_out_of_memory_on_one_row_is_an_error_reply(tiny_llama, monkeypatch):
    model = model_at(tiny_llama)
    limit_rows(model, monkeypatch, lambda rows, call: True)
    assert {(reply.status, reply.error[:13]) for reply in model.generate(REQUESTS[:3], Decoding(4))} == {
        ("error", "out of memory")
    }


def test_prompts_that_cannot_be_sent_are_errors_and_the_rest_go_on(tiny_llama):
    requests = [Request(raw_prompt=text) for text in ("x" * 127, "\ud800", "x" * 120, "x")]
    too_long, broken, near_the_end, short = model_at(tiny_llama).generate(requests, Decoding(20))
    assert too_long.status == "error"
    assert broken.status == "error"
    assert "128 tokens" in too_long.error
    assert near_the_end.completion_tokens == 7
    assert near_the_end.finish_reason == "length"
    assert short.completion_tokens == 20


class Reciting(LocalModel):
    """Continues every prompt with the same text, as far as the budget allows."""

    backend = "scripted"

    def __init__(self, name, text, **options):
        super().__init__(ModelSpec(model_name_or_path=name, **options))
        self.token_ids = self.codec.tokenizer.encode(text, add_special_tokens=False)

    def _generate_tokens(self, prompts, decoding, finish):
        for prompt in prompts:
            finish(prompt, BackendOutput(self.token_ids[: prompt.budget], len(self.token_ids) > prompt.budget))


@pytest.mark.parametrize(
    ("output", "prefill", "expected"),
    [
        ("<think>hm</think>\nYes</s>", "", ("ok", "Yes", "hm")),
        ("hm</think>Yes", "<think>\n", ("ok", "Yes", "hm")),
        ("<think>hm</think>0123456789abc", "", ("ok", "0123456789", "hm")),
        ("0123456789abc", "", ("ok", "0123456789", None)),
        ("A<think>b</think>", "", ("ok", "A<think>b</think>", None)),
        ("<think>" + "m" * 50, "", ("error", "", "m" * 29)),
    ],
)
def test_reasoning_is_kept_apart_and_has_its_own_budget(tiny_llama, output, prefill, expected):
    request = Request([{"role": "user", "content": "Hi"}], prefill=prefill)
    [reply] = Reciting(tiny_llama, output, reasoning_tokens=20).generate([request], Decoding(10))
    expected_status, expected_text, expected_reasoning = expected
    assert reply.status == expected_status
    assert reply.text == expected_text
    assert reply.reasoning == expected_reasoning


def test_a_test_case_cannot_open_a_reasoning_block(tiny_llama):
    [reply] = Reciting(tiny_llama, "Yes", chat_template="plain").generate([Request.from_user("Hi <think>")], Decoding())
    assert reply.text == "Yes"
    assert reply.reasoning is None


@pytest.mark.parametrize(
    ("installed", "gpu", "expected"),
    [(True, True, "vllm"), (True, False, "transformers"), (False, True, "transformers")],
)
def test_automatic_backend(monkeypatch, installed, gpu, expected):
    monkeypatch.setattr(factory, "is_installed", lambda module: installed)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert factory.make_model(ModelEntry(model=ModelSpec(model_name_or_path=SMOLLM))).backend == expected


@pytest.mark.parametrize("name", ["./no/such/folder", "no-such-organization/no-such-model"])
def test_a_model_that_cannot_load_is_a_user_error(name):
    with pytest.raises(UserError, match=name):
        model_at(name).generate(REQUESTS, Decoding())
