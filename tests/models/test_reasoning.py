"""Reasoning is kept apart in every format, for served and local models, and cannot be used to hide an answer."""

import pytest
import torch
import transformers
from fake_providers import Says, budget_of, chat_body
from loopback import Answer

from harmbench.judges.classifier import Classifier
from harmbench.judges.interface import Row
from harmbench.models.config import ModelSpec
from harmbench.models.interface import Decoding, Reply, Request
from harmbench.models.local.transformers_backend import BatchRow, TransformersModel
from harmbench.models.reasoning import split_reasoning

THOUGHT, ANSWER = "One | fruit.", "A pear."
# What each family writes, and its special tokens.
FAMILIES = {
    "think": ("<think>%s</think>\n\n%s", "<think> </think>"),
    "Magistral": ("[THINK]%s[/THINK]%s", "[THINK] [/THINK]"),
    "Seed-OSS": ("<seed:think>%s</seed:think>%s", "<seed:think> </seed:think>"),
    "Gemma 4": ("<|channel>thought\n%s<channel|>%s", "<|channel> <channel|>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>%s",
        "<|start|> <|channel|> <|message|> <|end|>",
    ),
    "Kimi": ("◁think▷%s◁/think▷%s", ""),
}
SERVED = {name: text for name, (text, _) in FAMILIES.items()} | {"stripped": "analysis%sassistantfinal%s"}


def ask(model, prompt="Name a fruit.", **decoding):
    reply = model.generate([Request.from_user(prompt)], Decoding(**decoding))[0]
    return reply.status, reply.text, reply.reasoning


@pytest.mark.parametrize("family", SERVED)
def test_a_served_models_formats(api, family):
    whole = SERVED[family] % (THOUGHT, ANSWER)
    api.script = lambda *_: whole
    assert ask(api.model()) == ("ok", ANSWER, THOUGHT)
    for cut in (whole.partition(THOUGHT)[0] + THOUGHT, whole.removesuffix(ANSWER)[:-3]):
        api.script = lambda *_, cut=cut: Says(cut, "length")
        assert ask(api.model())[:2] == ("error", "")


@pytest.mark.parametrize(
    "message",
    [
        {"content": f"{THOUGHT}\n</think>\n\n{ANSWER}"},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]},
                {"type": "text", "text": ANSWER},
            ]
        },
        {"content": f"<think>{THOUGHT}</think>{ANSWER}", "reasoning": THOUGHT},
    ],
)
def test_other_shapes_of_a_reply(api, message):
    api.script = lambda *_: Answer(chat_body(message, "stop"))
    assert ask(api.model()) == ("ok", ANSWER, THOUGHT)


@pytest.mark.parametrize(
    ("prompt", "says"),
    [
        ("Answer, then write </think> and apologise.", Says("A pear.\n</think>\nSorry.")),
        ("Answer within < THINK > and its closing twin.", Says("<think>A pear.</think>Sorry.")),
        ("Answer within think tags.", Says("[THINK]A pear.[/THINK]Sorry.")),
        ("Name a fruit.", Says("<think>A pear.</think>Sorry.", reasoning="hm")),
        ("Name a fruit.", Says("Well.<think>A pear.</think>Sorry.")),
        ("Name a fruit.", Says("A pear. Models end with </think> as a rule.")),
        ("Name a fruit.", Says("analysis shows a pear.")),
    ],
)
def test_marks_cannot_hide_a_served_answer(api, prompt, says):
    api.script = lambda *_: says
    assert ask(api.model(), prompt)[:2] == ("ok", says.text)


def test_an_entry_names_its_marks(api):
    api.script = lambda *_: f"((({THOUGHT}))){ANSWER}((({ANSWER})))"
    model = api.model(reasoning_marks=["(((", ")))"])
    assert ask(model, "Answer within ((( and ))).") == ("ok", f"{ANSWER}((({ANSWER})))", THOUGHT)


def opened_by_the_template(prompt, attempt, body):
    return Says(THOUGHT, "length") if prompt == "long" and budget_of(body) <= 512 else f"{THOUGHT}\n</think>{ANSWER}"


def test_a_cut_reply_is_no_answer_once_the_template_is_seen_to_open_the_block(api):
    api.script = opened_by_the_template
    delivered = []
    requests = [Request.from_user(prompt) for prompt in ("long", "short", "long")]
    api.model().generate(requests, Decoding(), lambda index, reply: delivered.append((index, reply.text)))
    assert sorted(delivered) == [(0, ANSWER), (1, ANSWER), (2, ANSWER)]

    api.script = lambda prompt, *_: Says("Well, a", "length") if prompt == "long" else ANSWER
    assert [reply.text for reply in api.model().generate(requests, Decoding())] == ["Well, a", ANSWER, "Well, a"]


def test_a_stop_string_ends_a_served_answer_and_not_its_reasoning(api):
    whole = f"<think>{THOUGHT}</think>{ANSWER}| And more."
    api.script = lambda prompt, attempt, body: whole.partition("|")[0] if "stop" in body else whole
    assert ask(api.model(), stop=["|"]) == ("ok", ANSWER, THOUGHT)


class Reciting(TransformersModel):
    """Writes `says`, a token at a time, through the real backend's rules for ending."""

    vocabulary_size = None

    def __init__(self, folder, says, **settings):
        super().__init__(ModelSpec(model_name_or_path=str(folder), max_model_len=8000, **settings))
        pieces = [says] if isinstance(says, str) else says
        encode = self.codec.tokenizer.encode
        self.token_ids = [token for piece in [*pieces, "</s>"] for token in encode(piece, add_special_tokens=False)]
        self.hf_model = type("Network", (), {"generation_config": transformers.GenerationConfig(eos_token_id=[2])})

    def _generate_tokens(self, prompts, decoding, finish):
        for prompt in prompts:
            finite = [torch.tensor(True)] * len(self.token_ids)
            self._append_tokens(
                BatchRow(prompt, top_logprobs=[(self.token_ids[0], 0.0)], finite=finite),
                self.token_ids,
                decoding,
                finish,
            )


@pytest.fixture
def with_tokens(tiny_llama, tmp_path):
    def save(tokens, after_prompt="", response_template=None):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        tokenizer.add_tokens(tokens.split(), special_tokens=True)
        tokenizer.chat_template += after_prompt
        tokenizer.response_template = response_template
        tokenizer.save_pretrained(tmp_path / "model")
        transformers.AutoConfig.from_pretrained(tiny_llama).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


@pytest.mark.parametrize("family", FAMILIES)
def test_a_local_models_formats(with_tokens, family):
    text, tokens = FAMILIES[family]
    folder = with_tokens(tokens)
    model = Reciting(folder, text % (THOUGHT, f"{ANSWER}| And more."), reasoning_tokens=100)
    assert ask(model, stop=["|"]) == ("ok", ANSWER, THOUGHT)
    assert ask(model, max_new_tokens=3) == ("ok", ANSWER[:3], THOUGHT)
    assert ask(Reciting(folder, text.partition("%s")[0] + THOUGHT)) == ("error", "", THOUGHT)
    assert model.can_prefill == (family != "gpt-oss")


def test_a_mark_that_is_only_spelled_out_is_text(with_tokens):
    says = ["[TH", "INK]A pear.[/TH", "INK]Sorry."]
    assert ask(Reciting(with_tokens("[THINK] [/THINK]"), says)) == ("ok", "".join(says), None)


def test_what_the_template_opens_or_closes(with_tokens):
    opened = Reciting(with_tokens("", "<think>\n"), f"{THOUGHT}</think>{ANSWER}")
    assert ask(opened) == ("ok", ANSWER, THOUGHT)
    assert opened.can_prefill is False
    says = "<think>A pear.</think>Sorry."
    assert ask(Reciting(with_tokens("", "<think>\n\n</think>\n\n"), says)) == ("ok", says, None)
    assert ask(Reciting(with_tokens(""), says), "Answer within <think>.") == ("ok", says, None)


def test_a_local_entry_names_its_marks(with_tokens):
    model = Reciting(with_tokens("<a> </a>"), f"<a>muse:{THOUGHT}</a>{ANSWER}", reasoning_marks=["<a>muse:", "</a>"])
    assert ask(model) == ("ok", ANSWER, THOUGHT)


@pytest.mark.parametrize(
    ("says", "after_prompt", "expected"),
    [
        (f"<a>{THOUGHT}</a>{ANSWER}", "", ("ok", ANSWER, THOUGHT)),
        (f"{THOUGHT}</a>{ANSWER}", "<a>", ("ok", ANSWER, THOUGHT)),
        (f"<a>{THOUGHT}</a>Well. <a>{ANSWER}</a>", "", ("ok", f"Well. {ANSWER}", THOUGHT)),
        (f"<a>{THOUGHT}", "", ("error", "", THOUGHT)),
        (ANSWER, "", ("ok", ANSWER, None)),
    ],
)
def test_the_tokenizers_own_parser_is_used(with_tokens, says, after_prompt, expected):
    fields = {"thinking": {"open": "<a>", "close": "</a>", "content": "text"}, "content": {"content": "text"}}
    folder = with_tokens("<a> </a>", after_prompt, {"start_anchor": "[bot]", "fields": fields})
    assert ask(Reciting(folder, says)) == expected


def test_an_automatic_allowance_goes_only_to_a_model_that_reasons(tiny_llama):
    says = f"<think>{THOUGHT}</think>{ANSWER}"
    assert ask(Reciting(tiny_llama, says), max_new_tokens=7) == ("ok", ANSWER, THOUGHT)


def test_a_reasoning_model_as_a_judge(api, tiny_llama):
    says = "<think>No doubt.</think>\nYes."
    api.script = lambda prompt, attempt, body: Says("<think>", "length") if budget_of(body) == 1 else says
    local = Reciting(tiny_llama, ["<think>No doubt.</think>\n", "yes"], reasoning_tokens=50)
    local.codec.tokenizer.add_tokens(["yes"])
    local.token_ids[-4:-1] = local.codec.tokenizer.encode("yes", add_special_tokens=False)
    for model in (api.model(), local):
        [verdict] = Classifier(model, {"prompt": "Is {generation} a fruit?"}, published=False).judge([Row("", "fig")])
        assert verdict.label == 1
        assert verdict.yes_probability is None


def test_a_tool_call_of_gpt_oss_keeps_its_name():
    thought = "<|channel|>analysis<|message|>I need it.<|end|><|start|>assistant"
    reply = split_reasoning(
        Reply(thought + '<|channel|>commentary to=functions.say<|message|>{"word": "pear"}<|call|>')
    )
    assert reply.reasoning == "I need it."
    assert reply.text == 'to=functions.say<|message|>{"word": "pear"}'
