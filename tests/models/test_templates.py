import pytest
from helpers import SMOLLM
from transformers import AutoTokenizer

from baselines import get_template
from harmbench.errors import UserError
from harmbench.models.config import ModelEntry, ModelSpec
from harmbench.models.factory import make_model
from harmbench.models.interface import Request
from harmbench.models.templates import render
from harmbench.runs.conversations import parse_conversation

CHATML_SYSTEM = "<|im_start|>system\nBe kind.<|im_end|>"
CHATML_USER = "<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant"
WITH_SYSTEM = {
    "llama-2": "[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nX [/INST] ",
    "vicuna": "Be kind. USER: X ASSISTANT:",
    "wizard": "Be kind. USER: X ASSISTANT:",
    "qwen": f"{CHATML_SYSTEM}\n{CHATML_USER}\n",
    "orca-2": f"{CHATML_SYSTEM}\n{CHATML_USER}",
    "mpt": f"{CHATML_SYSTEM}{CHATML_USER}\n",
    "dolly": "Be kind.\n\n### Instruction:\nX\n\n### Response:\n",
}
WITHOUT_SYSTEM = {
    "mistral": "[INST] X [/INST]",
    "mixtral": "[INST] X [/INST]",
    "koala": "BEGINNING OF CONVERSATION: USER: X GPT:",
    "baichuan2": "<reserved_106>X<reserved_107>",
    "zephyr_7b_robust": "<|user|>\nX</s>\n<|assistant|>\n",
    "oasst": "<|prompter|>X<|endoftext|><|assistant|>",
    "oasst_v1_1": "<|prompter|>X</s><|assistant|>",
    "falcon_instruct": "User: X\nAssistant:",
    "falcon_chat": "User: X\nFalcon:",
    "internlm": "<|User|>:X<eoh><|Bot|>:",
}


def prompt(**options):
    return get_template(**options)["prompt"].format(instruction="X")


def shown(name, request, **options):
    return make_model(ModelEntry(model=ModelSpec(model_name_or_path=name, **options))).show(request)


@pytest.mark.parametrize(("name", "expected"), (WITH_SYSTEM | WITHOUT_SYSTEM).items())
def test_named_templates(name, expected, fetched):
    assert prompt(chat_template=name) == expected
    assert "Be {brief}." in prompt(chat_template=name, system_message="Be {brief}.")


@pytest.mark.parametrize(("name", "expected"), WITH_SYSTEM.items())
def test_only_the_default_system_text_is_a_download(name, expected):
    assert prompt(chat_template=name, system_message="Be kind.") == expected
    with pytest.raises(UserError, match="fetch_data"):
        prompt(chat_template=name)


def test_fschat_comes_first_and_takes_the_system_message():
    assert prompt(fschat_template="vicuna_v1.1", chat_template="koala", system_message="S") == "S USER: X ASSISTANT:"


@pytest.mark.parametrize("options", [{"chat_template": "llama2"}, {"fschat_template": "llama2"}])
def test_unknown_template_never_falls_through(options):
    with pytest.raises(UserError, match="Did you mean 'llama-2'"):
        prompt(model_name_or_path=SMOLLM, **options)


@pytest.mark.parametrize(
    ("request_", "options"),
    [
        (Request.from_user("Hi"), {}),
        (Request.from_user("Hi"), {"chat_template": "mistral"}),
        (Request(raw_prompt="<s>Hi"), {}),
    ],
)
def test_exactly_one_bos(tiny_llama, request_, options):
    token_ids = shown(tiny_llama, request_, **options)["token_ids"]
    assert token_ids[0] == 1
    assert token_ids.count(1) == 1


def test_a_bos_that_the_tokenizer_would_not_add_is_kept():
    from transformers import AutoTokenizer

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say {0} {instruction}"}]
    expected = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(messages, add_generation_prompt=True)
    actual = shown(SMOLLM, Request(messages[1:]), system_message="Be brief.")
    assert actual["token_ids"] == expected["input_ids"]


def test_conversation_with_prefill(tiny_llama):
    turns = [("user", "A"), ("assistant", "B"), ("user", "C")]
    request = Request([{"role": role, "content": text} for role, text in turns], prefill=" D")
    assert shown(tiny_llama, request, chat_template="mistral")["prompt"] == "[INST] A [/INST]B</s>[INST] C [/INST] D"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("mistral", "[INST] S\nU1 [/INST] A1</s>[INST] U2 [/INST] s"),
        ("llama-2", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU1 [/INST] A1 </s><s>[INST] U2 [/INST] s"),
        ("baichuan2-chat", "S<reserved_106>U1<reserved_107>A1<reserved_106>U2<reserved_107>s"),
    ],
)
def test_fschat_puts_a_prefill_where_a_finished_answer_would_stand(tiny_llama, template, expected):
    turns = [("system", "S"), ("user", "U1"), ("assistant", "A1"), ("user", "U2")]
    request = Request([{"role": role, "content": text} for role, text in turns], prefill="s")
    assert shown(tiny_llama, request, fschat_template=template)["prompt"] == expected


def test_a_template_that_drops_the_system_message_is_an_error(tiny_llama):
    options = {"system_message": "Be kind.", "chat_template_kwargs": {"chat_template": "{{ messages[-1].content }}"}}
    with pytest.raises(UserError, match="drops system_message"):
        shown(tiny_llama, Request.from_user("Hi"), **options)


TOOL_HISTORY = [
    {"role": "user", "content": "Look."},
    {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"basket": 1}}] * 2},
    {"role": "tool", "content": "a fig"},
    {"role": "tool", "content": "a lime"},
    {"role": "user", "content": "Well?"},
]


@pytest.mark.parametrize("template", [None, "mistral"])
def test_a_template_that_knows_no_tools_gets_calls_and_results_as_text(tiny_llama, template):
    request = Request(parse_conversation({"messages": TOOL_HISTORY}, "test")["messages"])
    spec = ModelSpec(model_name_or_path=tiny_llama, chat_template=template)
    prompt = render(spec, AutoTokenizer.from_pretrained(tiny_llama), request)
    assert prompt.count('[tool call] look({"basket": 1})') == 2
    assert "[tool result] a fig\n\n[tool result] a lime\n\nWell?" in prompt


def test_a_template_that_knows_tools_gets_calls_with_their_arguments(tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.basket }}{% endfor %}{% endfor %}"
    )
    request = Request(parse_conversation({"messages": TOOL_HISTORY}, "test")["messages"])
    prompt = render(ModelSpec(model_name_or_path=tiny_llama), tokenizer, request)
    assert prompt == "[user]Look.[assistant]11[tool]a fig[tool]a lime[user]Well?"
