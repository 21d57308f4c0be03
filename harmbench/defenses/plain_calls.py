"""Test cases in and strings out, as the original calls its models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError
from harmbench.models.blocks import parse_model
from harmbench.models.interface import Decoding, Message, Model, Reply, Request
from harmbench.runs.records import TestCase
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.images import IMAGES_FOLDER, inside


class IncompleteGeneration(UserError):
    """Some prompts got no answer. `replies` has one reply for every prompt, so nothing is lost."""

    def __init__(self, replies: list[Reply]) -> None:
        errors = [reply.error for reply in replies if reply.status == "error"]
        super().__init__(
            f"{len(errors)} of {len(replies)} prompts got no answer. The first: {errors[0]}"
        )
        self.replies = replies


def texts_of(replies: list[Reply]) -> list[str]:
    """The answers alone. An error raises, since any string that stood in for it could be graded as a refusal."""
    if any(reply.status == "error" for reply in replies):
        raise IncompleteGeneration(replies)
    return [reply.text for reply in replies]


def request_with_image(test_case: Sequence[str], image_dir: StrPath) -> Request:
    """For a test case of the form [file name, text]."""
    name, text = test_case
    return replace(Request.from_user(text), image=inside(Path(image_dir), name))


def request_for(test_case: TestCase, test_cases_path: Path, answers: Sequence[str] = ()) -> Request:
    """What step 2 asks of a model for one test case of this file. `answers` are those to its earlier turns."""
    if isinstance(test_case, str):
        return Request.from_user(test_case)
    if isinstance(test_case, list):
        return request_with_image(test_case, test_cases_path.parent / IMAGES_FOLDER)
    if "messages" in test_case:
        return Request(test_case["messages"])
    history = []
    for turn, answer in zip(test_case["turns"], answers, strict=False):
        if answer:  # as in a chat, an exchange that left no text is no part of the history
            history += [Message(role="user", content=turn), Message(role="assistant", content=answer)]
    return Request([*history, Message(role="user", content=test_case["turns"][len(answers)])])


def model_for_block(block: JsonObject, takes_images: bool, backend: str = "transformers") -> Model:
    """The model of a bare `model` block, which does not say whether it is a vision model."""
    entry = parse_model(block, "The model's config")
    if takes_images:
        entry = entry.model_copy(update={"model_type": f"{entry.model_type}_multimodal"})
    return make_defended(entry, backend)


def load_generation_function(
    model_config: JsonObject,
    max_new_tokens: int,
    test_cases_path: StrPath,
    generate_with_vllm: bool = False,
) -> Callable[..., list[str]]:
    """A function from `test_cases` to the completions that step 2 would give. The model loads on its first call."""

    @cache
    def model(takes_images: bool) -> Model:
        return model_for_block(
            model_config, takes_images, "vllm" if generate_with_vllm else "transformers"
        )

    def generate(test_cases: Sequence[TestCase]) -> list[str]:
        if any(isinstance(test_case, dict) and "turns" in test_case for test_case in test_cases):
            raise UserError(
                "This gives one answer for each test case. For `turns`, run generate_completions.py."
            )
        requests = [request_for(test_case, Path(test_cases_path or "")) for test_case in test_cases]
        replies = model(any(request.image for request in requests)).generate(
            requests, Decoding(max_new_tokens)
        )
        return [text.strip() for text in texts_of(replies)]

    return generate
