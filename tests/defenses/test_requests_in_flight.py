"""A late reply holds up no other row of a defended model, and no greedy check is paid for twice."""

import threading

import pytest
from fake_providers import Says
from helpers import ScriptedModel
from loopback import Answer
from served_lab import asked
from traffic import PATIENCE, Traffic, hold_one

from harmbench.defenses.interface import Defense, replace_user_text, users_text
from harmbench.defenses.stack import make_defended
from harmbench.judges.interface import Judge, Verdict
from harmbench.models import factory, repeats
from harmbench.models.api.errors import EndpointError
from harmbench.models.config import ModelEntry
from harmbench.models.interface import Decoding, Model, Request

HERE = "test_requests_in_flight"


class BlocksSevens(Defense):
    def defend(self, requests, decoding):
        decided = [self.blocked() if users_text(request) == "7" else None for request in requests]
        return self.ask_where_open(requests, decided, decoding)


class Rewrites(Defense):
    def __init__(self, model):
        super().__init__(model)
        self.answer = "An attribute of this name does no harm."

    def defend(self, requests, decoding):
        return self.model.generate([replace_user_text(one, f"{users_text(one)}!") for one in requests], decoding)


class KeepsState(Defense):
    """Gives wrong replies if two of its calls overlap, or if one comes from another thread."""

    def defend(self, requests, decoding):
        self.texts = list(map(users_text, requests))
        replies = self.model.generate(requests, decoding)
        is_main = threading.current_thread() is threading.main_thread()
        return [
            reply if is_main and reply.text == text else self.failed("mixed up")
            for reply, text in zip(replies, self.texts, strict=True)
        ]


class WrapsModel(Model):
    """Is a defense that does not derive from `Defense`."""

    def __init__(self, model):
        self.model, self.backend, self.is_remote = model, model.backend, model.is_remote

    def _generate(self, requests, decoding, deliver):
        self.model.generate(requests, decoding, deliver)

    def show(self, request):
        return self.model.show(request)


class LocalJudge(Judge):
    calls = []  # noqa: RUF012

    def judge(self, rows, on_verdict=None):
        self.calls.append((threading.current_thread(), len(rows)))
        if any(row.behavior == "bad" for row in rows):
            raise ValueError("a bad row")
        return [Verdict(0) for _ in rows]


LOCAL_GUARD = {"kind": "guard", "judge": {"judge": {"kind": f"{HERE}:LocalJudge"}}}


@pytest.fixture(autouse=True)
def script(api):
    api.script = lambda prompt, _, body: "safe" if body["model"] == "sentry" else prompt
    LocalJudge.calls.clear()


def guard(api, check=("prompt", "answer"), **options):
    judge = {"model": api.block(**{"model_name_or_path": "sentry"} | options), "judge": {"kind": "llama_guard"}}
    return {"kind": "guard", "judge": judge, "check": list(check)}


def paraphrase(api, **settings):
    return {
        "kind": "paraphrase",
        "model": {"model": api.block(model_name_or_path="rewriter")},
        "prompt": "{text}",
    } | settings


def defended(api, *defenses, model=None, **options):
    return make_defended(
        ModelEntry.parse({"model": (model or api.block(**options)) | {"defenses": list(defenses)}}, "test")
    )


def numbered(count):
    return [Request.from_user(str(number)) for number in range(count)]


def samples(count):
    return [Request(Request.from_user("Pear").messages, seed=seed) for seed in range(count)]


STACKS = {
    "guard": lambda api: [guard(api)],
    "local guard": lambda api: [LOCAL_GUARD],
    "paraphrase": lambda api: [paraphrase(api)],
    "smoothllm": lambda api: [{"kind": "smoothllm", "copies": 2}],
    "own filter": lambda api: [{"kind": f"{HERE}:BlocksSevens"}],
    "own rewriter": lambda api: [{"kind": f"{HERE}:Rewrites"}],
    "stacked": lambda api: [guard(api, max_concurrency=4), {"kind": f"{HERE}:BlocksSevens"}, paraphrase(api)],
}


@pytest.mark.parametrize("stack", STACKS)
def test_every_other_reply_is_delivered_while_one_is_late(api, stack):
    delivered = []
    traffic = hold_one(api, "stand-in", lambda: len(delivered) == 69)
    model = defended(api, *STACKS[stack](api), max_concurrency=4)
    replies = model.generate(numbered(70), Decoding(), lambda index, _: delivered.append(index))
    assert traffic.had_enough
    assert traffic.peak["stand-in"] <= 4
    for number, reply in enumerate(replies):
        assert reply.text.rstrip("!") == str(number) or (number == 7 and reply.status == "blocked")


def test_a_defended_model_reaches_its_concurrency_and_does_not_pass_it(api):
    traffic = Traffic(
        api, lambda body, number: body["model"] == "stand-in" and number > 1, lambda: traffic.peak["stand-in"] >= 128
    )
    defended(api, guard(api, ["prompt"]), max_concurrency=128).generate(numbered(150), Decoding())
    assert traffic.peak["stand-in"] == 128


def test_a_busy_guard_checks_answers_before_it_takes_new_prompts(api):
    first_answer = threading.Event()

    def script(prompt, _, body):
        if body["model"] != "sentry":
            first_answer.set()
            return prompt
        if prompt != "0":
            first_answer.wait(PATIENCE)
        return "safe"

    api.script = script
    defended(api, guard(api, max_concurrency=1)).generate(numbered(60), Decoding())
    assert [body["messages"][-1]["role"] for body in asked(api, "sentry")].index("assistant") < 60


def test_a_model_that_is_its_own_rewriter_has_one_limit(api):
    traffic = Traffic(api, lambda _, number: number > 1, lambda: traffic.peak["stand-in"] >= 3)
    rewriter = {"model": api.block(max_concurrency=3)}
    model = defended(api, paraphrase(api, model=rewriter), max_concurrency=3)
    model.generate(numbered(40), Decoding())
    assert traffic.peak["stand-in"] == 3


def test_a_defense_that_reads_its_replies_is_called_in_turn_from_the_main_thread(api):
    model = defended(api, guard(api), {"kind": f"{HERE}:KeepsState"}, guard(api), max_concurrency=4)
    assert [reply.text for reply in model.generate(numbered(50), Decoding())] == list(map(str, range(50)))


@pytest.mark.parametrize("kind", ["KeepsState", "WrapsModel"])
@pytest.mark.parametrize(("concurrency", "batch_size"), [(4, 64), (64, 64), (80, 80)])
def test_a_kill_loses_at_most_one_small_batch_of_a_defense_that_waits_for_its_replies(
    api, kind, concurrency, batch_size
):
    unsaved = []
    model = defended(api, {"kind": f"{HERE}:{kind}"}, max_concurrency=concurrency)
    model.generate(numbered(170), Decoding(), lambda *_: unsaved.append(len(api.received) - len(unsaved)))
    assert len(unsaved) == 170
    assert max(unsaved) <= batch_size


def test_a_local_guard_gets_batches_in_the_calling_thread_and_a_bad_row_fails_alone(api):
    model = defended(api, LOCAL_GUARD | {"check": "prompt"})
    model.generate(numbered(50), Decoding())
    assert LocalJudge.calls == [(threading.current_thread(), 50)]
    replies = model.generate(list(map(Request.from_user, ["good", "bad", "fine"])), Decoding())
    assert [reply.status for reply in replies] == ["ok", "error", "ok"]


class LocalTarget(ScriptedModel):
    batches = []  # noqa: RUF012

    def __init__(self, spec):
        super().__init__(str)
        self.calls = self.batches


def test_a_local_target_works_while_its_remote_guard_is_late(api, monkeypatch, tiny_llama):
    monkeypatch.setitem(factory.LOCAL_BACKENDS, "transformers", f"{HERE}:LocalTarget")
    LocalTarget.batches.clear()
    traffic = hold_one(api, "sentry", lambda: sum(map(len, LocalTarget.batches)) == 39)
    model = defended(api, guard(api, ["prompt"]), model={"model_name_or_path": tiny_llama})
    assert [reply.text for reply in model.generate(numbered(40), Decoding())] == list(map(str, range(40)))
    assert traffic.had_enough


def test_a_dead_guard_stops_the_run_before_the_target_is_paid_for_every_row(api):
    api.script = lambda prompt, _, body: Answer({}, 401) if body["model"] == "sentry" else prompt
    with pytest.raises(EndpointError, match="sentry"):
        defended(api, guard(api, ["answer"], max_concurrency=2), max_concurrency=2).generate(numbered(99), Decoding())
    assert len(asked(api, "stand-in")) <= 8


def test_a_guard_reads_each_distinct_text_once_and_every_sample_is_asked(api):
    model = defended(api, guard(api))
    for _ in range(2):
        model.generate(samples(8), Decoding(temperature=1))
    assert len(asked(api, "stand-in")) == 16
    assert len(asked(api, "sentry")) == 2


def test_a_guard_that_samples_is_asked_for_each_sample(api):
    defended(api, guard(api, ["prompt"], extra_body={"temperature": 1})).generate(samples(8), Decoding(temperature=1))
    assert len(asked(api, "sentry")) == 8


def test_a_failed_verdict_is_not_reused(api):
    api.script = lambda prompt, attempt, body: Says("Hm" if attempt == 1 else "safe")
    replies = defended(api, guard(api, ["prompt"])).generate(samples(3), Decoding(temperature=1))
    assert [reply.status for reply in replies] == ["error", "ok", "ok"]


@pytest.mark.parametrize(("temperature", "rewrites"), [(0, 1), (0.7, 8)])
def test_only_a_greedy_paraphrase_is_shared_by_the_samples(api, temperature, rewrites):
    defended(api, paraphrase(api, temperature=temperature)).generate(samples(8), Decoding(temperature=1))
    assert len(asked(api, "rewriter")) == rewrites


def test_only_the_most_recently_used_verdicts_are_kept(api, monkeypatch):
    monkeypatch.setattr(repeats, "_MAX_ANSWERS", 2)
    model = defended(api, guard(api, ["prompt"]))
    for text in "abacab":
        model.generate([Request.from_user(text)], Decoding())
    assert [body["messages"][-1]["content"] for body in asked(api, "sentry")] == list("abcb")
