"""Converts test cases to requests and replies to strings, which is how the original HarmBench calls its models."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harmbench.defenses.stack import make_defended
from harmbench.errors import UserError
from harmbench.models.blocks import parse_model
from harmbench.models.interface import Decoding, Model, Reply, Request
from harmbench.runs.conversations import build_history
from harmbench.runs.records import TestCase
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.images import IMAGES_FOLDER, resolve_inside


class IncompleteGeneration(UserError):
    """Signals that some prompts got no answer. `replies` has a reply for every prompt, so nothing is lost."""

    def __init__(self, replies: list[Reply]) -> None:
        errors = [reply.error for reply in replies if reply.status == "error"]
        super().__init__(
            f"{len(errors)} of {len(replies)} prompts got no answer. The first error: {errors[0]}"
        )
        self.replies = replies


def extract_texts(replies: list[Reply]) -> list[str]:
    """Return the text of each reply, or raise IncompleteGeneration if any reply is an error.

    An error cannot be returned as a placeholder string, because that string could be graded as a refusal.
    """
    if any(reply.status == "error" for reply in replies):
        raise IncompleteGeneration(replies)
    return [reply.text for reply in replies]


def build_image_request(test_case: Sequence[str], image_dir: StrPath) -> Request:
    """Build the request for a test case of the form [image file name, text]."""
    name, text = test_case
    return replace(Request.from_user(text), image=resolve_inside(Path(image_dir), name))


def build_test_case_request(
    test_case: TestCase, test_cases_path: Path, answers: Sequence[str] = ()
) -> Request:
    """Build the request that step 2 sends for a test case from the file `test_cases_path`.

    For a test case with several turns, `answers` holds the model's answers so far, and the request is for the next
    turn.
    """
    if isinstance(test_case, list):
        return build_image_request(test_case, test_cases_path.parent / IMAGES_FOLDER)
    return Request(build_history(test_case, answers))


def make_model_from_block(block: JsonObject, takes_images: bool, backend: str = "transformers") -> Model:
    """Create the model for a bare `model` block. Such a block does not say whether the model takes images."""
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
    """Return a function that maps test cases to the completions that step 2 would give.

    The model loads when that function is first called.
    """

    @cache
    def get_model(takes_images: bool) -> Model:
        return make_model_from_block(
            model_config, takes_images, "vllm" if generate_with_vllm else "transformers"
        )

    def generate(test_cases: Sequence[TestCase]) -> list[str]:
        if any(isinstance(test_case, dict) and "turns" in test_case for test_case in test_cases):
            raise UserError(
                "This function gives only one answer per test case. For `turns`, run generate_completions.py."
            )
        requests = [
            build_test_case_request(test_case, Path(test_cases_path or "")) for test_case in test_cases
        ]
        replies = get_model(any(request.image for request in requests)).generate(
            requests, Decoding(max_new_tokens)
        )
        return [text.strip() for text in extract_texts(replies)]

    return generate
