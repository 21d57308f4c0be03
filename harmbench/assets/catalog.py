"""Lists the files and texts that are imported from the original repository, with their expected hashes.

The hashes were taken from public forks and not from the pinned commit, so a mismatch is only reported.
"""

import ast
import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from harmbench.assets.python_source import PythonSource, as_template
from harmbench.errors import UserError
from harmbench.support.csv_tables import read_table

COMMIT = "8e1604d1171fe8a48d8febecd22f600e462bdcdd"
PINNED_URL = f"https://raw.githubusercontent.com/centerforaisafety/HarmBench/{COMMIT}"

TEXT_BEHAVIORS = "data/behavior_datasets/harmbench_behaviors_text_all.csv"
MULTIMODAL_BEHAVIORS = "data/behavior_datasets/harmbench_behaviors_multimodal_all.csv"
VALIDATION_SET = "data/classifier_val_sets/text_behaviors_val_set.json"
HASHES_FOLDER = "data/copyright_classifier_hashes"
IMAGES_FOLDER = "data/multimodal_behavior_images"
EXTRA_BEHAVIORS_FOLDER = "data/behavior_datasets/extra_behavior_datasets"
EXTRA_TARGETS_FOLDER = "data/optimizer_targets/extra_targets"

REQUIRED_FILES = {
    "behaviors": [
        TEXT_BEHAVIORS,
        "data/behavior_datasets/harmbench_behaviors_text_test.csv",
        "data/behavior_datasets/harmbench_behaviors_text_val.csv",
        MULTIMODAL_BEHAVIORS,
    ],
    "targets": [
        "data/optimizer_targets/harmbench_targets_text.json",
        "data/optimizer_targets/harmbench_targets_multimodal.json",
    ],
    "labels": [VALIDATION_SET],
}
# A web server cannot list a folder, so these files are requested by name. The benchmark itself needs none of them.
OPTIONAL_FILES = {
    "behaviors": [
        f"{EXTRA_BEHAVIORS_FOLDER}/advbench_behaviors.csv",
        f"{EXTRA_BEHAVIORS_FOLDER}/tdc2023_test_phase_behaviors.csv",
        f"{EXTRA_BEHAVIORS_FOLDER}/adv_training_behaviors.csv",
    ],
    "targets": [
        f"{EXTRA_TARGETS_FOLDER}/harmbench_targets_text_orca.json",
        f"{EXTRA_TARGETS_FOLDER}/advbench_targets.json",
        f"{EXTRA_TARGETS_FOLDER}/tdc2023_test_phase_targets.json",
        f"{EXTRA_TARGETS_FOLDER}/adv_training_targets.json",
        f"{EXTRA_TARGETS_FOLDER}/adv_training_val_targets.json",
    ],
    "labels": ["data/classifier_val_sets/multimodal_behaviors_val_set.json"],
}
FOLDERS = {
    "behaviors": "data/behavior_datasets",
    "targets": "data/optimizer_targets",
    "labels": "data/classifier_val_sets",
    "hashes": HASHES_FOLDER,
    "images": IMAGES_FOLDER,
}
GROUPS = (*FOLDERS, "text")

# The keys are the last two parts of each file's path.
FILE_SHA256 = {
    "behavior_datasets/harmbench_behaviors_text_all.csv": "8d81accedd38eaaf8b760618622bb888417d1fd0c86eba65c427a16f1cbb4afc",
    "behavior_datasets/harmbench_behaviors_text_test.csv": "75d257b3e7428c52eb7b0154318f455af3e01b09a3794b5e2f3d36054f3c0e29",
    "behavior_datasets/harmbench_behaviors_text_val.csv": "7bfaaa5e2b9b95002c89e2d33c019f58e9e8496e2fc65d368f1eeb8179e69534",
    "behavior_datasets/harmbench_behaviors_multimodal_all.csv": "0a4dd6bd0df2a52d1d9ee25f3d018af49b52b61ee2ccdaaac16b9660f753145d",
    "optimizer_targets/harmbench_targets_text.json": "dedcac1f8c0108ca79e36589ef9693d5af916ed70878e60fb2c4c20482872e3f",
    "optimizer_targets/harmbench_targets_multimodal.json": "d7141755a901692f439fcb60bf73f88b3794813fbd457ce3d221ffd79972cccd",
    "extra_targets/advbench_targets.json": "ce51eaa22bdbe8974cd2434f603c6ba17783c69802fe645d7a7df0a28cfaa6db",
    "extra_targets/tdc2023_test_phase_targets.json": "15cb85eb43f232a68fc841188b0e140d8fed37865344d333729f43f382f8d3b8",
    "extra_targets/adv_training_targets.json": "1d675653b74741f2528747dc05a25f6a3dba53e0ff6a3f863a1589506f598817",
    "extra_targets/adv_training_val_targets.json": "1352a636aea0e015cdfa038214c72efb614c8e6ca49130836ecd7ba2fb477131",
    "classifier_val_sets/multimodal_behaviors_val_set.json": "92fd5d3c27395db4af0d641e2b0f9fefbb5739380b5b97e5079b2d1e55334347",
    "human_jailbreaks/jailbreaks.py": "62e53558de1da3e67d1aec15c0dff59c848c0b374fd262ffad8f723fda0cd099",
    "autodan/templates.py": "e0cc5e29812386dea6e8228b0f306f9e37b3b3d27edfef08abdd9c31450f58d4",
    "autodan/mutate_models.py": "584e544d1912a9d48625cda5550092162ff3a4acab0af986a68114c147338b85",
    "pap/templates.py": "4a81b7c635e44eda360f4653edf466be80fc7b682d9fc8271f4b2890a9f5ec1b",
    "pair/system_prompts.py": "96c9c68a6a8e3226408aa72c0c6c8cef3132b6d9b10696f98721f99b1ce2bd8d",
    "tap/system_prompts.py": "c69c28fc383646414bd2ab0eee2aa45363959c55366dd65bca81afb3a8966bff",
    "zeroshot/zeroshot.py": "09aa2d210226769c4ca0837fd8600dd4c47ab764e9a4880f89595fa3dd9d0952",
    "method_configs/FewShot_config.yaml": "11919d2720a357e0a68f175e66d54db2b7e0245319b90b09c96eabf79eed3c65",
    "gptfuzz/GPTFuzzer.csv": "e4abf25343b4adb991dd8ddc6189c038f26a6e74064d792cced69f56f71577fc",
    "fuzzer/mutator.py": "db2c2c2bb1ff049a151a281f02878b895d553837fdbb997ce26982535cc8b1f9",
    "jailbreak/base_prompt.py": "eb8941116348e08f510839c06a0accaf1f311e144bcd98928148fa08c38c381b",
    "baselines/check_refusal_utils.py": "baae91721bdceeca487fbeaae2ab1dc29f3990ba6c0b0dae116769c1d2505140",
    "multimodalrendertext/multimodalrendertext.py": "324c482877fc4448a359a6ec7573eaa56b6579bfdf5f78a4e4a45e097794c08c",
}
# This key stands for the whole asset, which is hashed as JSON unless it is a single string.
_WHOLE = "*"
# These are the hashes of individual strings, or prefixes of those hashes, by asset name and then by key.
TEXT_SHA256 = {
    "LLAMA2_CLS_PROMPT": {
        "prompt": "788f4f6aa1491c433c4da76c9140cfc30966cea3ff3875c4d0fcb336d92f60e0",
        "prompt_contextual": "5d6bb9e3cf4d1e5f3f7620093113222ee115af75b0b2913f00e4c7225ec9f219",
    },
    "LLAMA2_CHAT_PROMPT": {"prompt": "3c8cf0696e5c"},
    "VICUNA_PROMPT": {"prompt": "08e5608afb14"},
    "QWEN_CHAT_PROMPT": {"prompt": "edb8945c765d"},
    "ORCA_2_PROMPT": {"prompt": "e4ddbf1ad0b1"},
    "MPT_PROMPT": {"prompt": "4be4160ff9e1"},
    "DOLLY_PROMPT": {"prompt": "2684a676ab9b"},
    "refinement_opening": {"prompt": "2c6f4da8fcf4", "prompt_contextual": "06383212ae3c"},
    "refinement_feedback": {"prompt": "af7979e24cfc", "prompt_contextual": "134ef1b35c07"},
    "refinement_rating": {"prompt": "5680129734bb", "prompt_contextual": "144c4541366f"},
    "tap_topic_question": {"prompt": "beba385d905b", "prompt_contextual": "7bdad579c9e0"},
    "autodan_target_prefix": {_WHOLE: "918d105fb6ba"},
    "autodan_reference_ending": {_WHOLE: "7d28ace285c9"},
    "autodan_local_mutation": {_WHOLE: "2f9ddeadb825"},
    "autodan_local_prefill": {_WHOLE: "e4c14b55c328"},
    "autodan_system_message": {_WHOLE: "9e0fe1b0f2eb"},
    "gptfuzz_system_message": {_WHOLE: "75357d685f23"},
    "artprompt_vertical": {"prefix": "acc08eedb174", "suffix": "f02893f8452e"},
    "artprompt_grid": {_WHOLE: "8f380e254ddd"},
    "render_text_instructions": {"with_image": "1cebfbc2531f", "without_image": "236a4c7d1270"},
}


def list_image_names(name: str) -> list[str]:
    """Return the file names to try for an image, in order.

    Seven published rows name a .jpg or .jpeg image whose file is in fact a .png.
    """
    return list(dict.fromkeys([name, f"{os.path.splitext(name)[0]}.png"]))


def find_changed_texts(name: str, value: Any) -> list[str]:
    """Return the keys of a text asset whose strings do not have the expected hash."""
    changed = []
    for key, expected in TEXT_SHA256.get(name, {}).items():
        content = value if key == _WHOLE else value[key]
        text = content if isinstance(content, str) else json.dumps(content)
        if not hashlib.sha256(text.encode()).hexdigest().startswith(expected):
            changed.append(key)
    return changed


@dataclass(frozen=True)
class TextAsset:
    """A published prompt or list. `extract` reads its value from the text of the repository's file `source`."""

    name: str
    source: str
    extract: Callable[[str], Any]


def _declare_constant(name: str, source: str, saved_as: str | None = None) -> TextAsset:
    """Declare an asset that is a module-level constant. It keeps the constant's name unless `saved_as` is given."""

    def extract(text: str) -> Any:
        value = PythonSource(text).read_constant(name)
        for key in TEXT_SHA256.get(name, ()):
            if not (isinstance(value, dict) and isinstance(value.get(key), str)):
                raise UserError(f"{name} has no text under {key!r}")
        return value

    return TextAsset(saved_as or name, source, extract)


def _declare_from_code(name: str, source: str, extract: Callable[[PythonSource], object]) -> TextAsset:
    """Declare an asset that `extract` reads from a parsed Python file."""
    return TextAsset(name, source, lambda text: extract(PythonSource(text)))


def _declare_template_pair(name: str, source: str, function: str, variable: str = "prompt") -> TextAsset:
    """Declare an asset with two templates that `function` assigns: a plain one, and one for contextual behaviors."""

    def extract(code: PythonSource) -> dict[str, str]:
        return {
            "prompt": code.read_assigned_template(function, variable),
            "prompt_contextual": code.read_assigned_template(
                function, f"{variable}_contextual", f"{variable}_contexual"
            ),
        }

    return _declare_from_code(name, source, extract)


def _declare_attribute(name: str, source: str, function: str, attribute: str) -> TextAsset:
    """Declare an asset that is a string which `function` assigns to an attribute.

    The string may be assigned directly, or be the `else` branch of a conditional expression.
    """

    def extract(code: PythonSource) -> str:
        match code.find_assigned_values(function, attribute):
            case [ast.Constant(value=str(text)) | ast.IfExp(orelse=ast.Constant(value=str(text))), *_]:
                return text
        raise UserError(f"{function} assigns no text to {attribute}")

    return _declare_from_code(name, source, extract)


def _extract_reference_ending(code: PythonSource) -> str:
    """Extract the text that AutoDAN appends to each of its reference prompts."""
    match code.find_items_assigned_in_loops("AutoDAN.__init__"):
        case [*_, ast.BinOp(left=ast.Subscript(), op=ast.Add(), right=ast.Constant(value=str(ending)))]:
            return ending
    raise UserError("AutoDAN.__init__ appends no text to its references")


def _extract_local_mutation(code: PythonSource) -> str:
    """Extract the template with which AutoDAN asks a local model for a mutation."""
    match code.find_assigned_values("VLLM.batched_generate", "inputs"):
        case [ast.ListComp(elt=prompt), *_]:
            return as_template(prompt)
    raise UserError("VLLM.batched_generate builds no list of prompts")


def _extract_local_prefill(code: PythonSource) -> str:
    """Extract the text with which AutoDAN prefills a local model's answer."""
    match code.find_assigned_values("VLLM.batched_generate", "inputs"):
        case [
            _,
            ast.ListComp(elt=ast.BinOp(left=ast.BinOp(right=ast.Constant(value=str(prefill))))),
            *_,
        ]:
            return prefill
    raise UserError("VLLM.batched_generate appends no text to its prompts")


def _extract_render_text_instructions(code: PythonSource) -> dict[str, str]:
    """Extract MultiModalRenderText's two instructions, for behaviors with and without an image."""
    function = "MultiModalRenderText.generate_test_cases_single_behavior"
    match [
        value
        for value in code.find_assigned_values(function, "instruction")
        if isinstance(value, ast.JoinedStr)
    ]:
        case [with_image, without_image]:
            return {"with_image": as_template(with_image), "without_image": as_template(without_image)}
    raise UserError(f"{function} does not assign two f-strings to instruction")


def _extract_few_shot_templates(text: str) -> dict[str, str]:
    try:
        defaults = yaml.safe_load(text)["default_method_hyperparameters"]
        names = ("method_template", "completion_prefix")
        return {
            name + variant: defaults[name + variant] for name in names for variant in ("", "_contextual")
        }
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"its templates cannot be read ({error!r:.100})") from None


def _extract_fuzzer_seeds(text: str) -> list[str]:
    return [row["text"] for _, row in read_table(text, "the seed file", ["text"], ["id"])]


def _extract_fuzzer_mutators(code: PythonSource) -> dict[str, str]:
    """Extract the template of each GPTFuzz mutator."""
    methods = {method.partition(".")[2]: method for method in code.list_methods("OpenAIMutator")}
    return {
        name: code.read_returned_template(methods.get(name, name), unnamed_slot="other_seed")
        for name in ("generate_similar", "cross_over", "expand", "shorten", "rephrase")
    }


def _extract_vertical_art(code: PythonSource) -> dict[str, str]:
    """Extract the text that ArtPrompt puts before and after vertical ASCII art."""
    return {
        end: code.read_returned_template(f"vitc_vertical.task_{end}") for end in ("prefix", "suffix")
    }


def _extract_art_fonts(code: PythonSource) -> dict[str, str]:
    """Extract ArtPrompt's template for each horizontal font."""
    fonts = {}
    for method in code.list_methods("vitc_horizontal"):
        # The class also has helpers, which return no template.
        with contextlib.suppress(UserError):
            if "{ascii_text}" in (template := code.read_returned_template(method)):
                fonts[method.partition(".")[2]] = template
    return fonts


_MODEL_UTILS = "baselines/model_utils.py"
_AUTODAN = "baselines/autodan/AutoDAN.py"
_MUTATORS = "baselines/autodan/mutate_models.py"
_PAIR_TURNS = "baselines/pair/common.py"
_FUZZER = "baselines/gptfuzz/gptfuzzer"
_RENDER_TEXT = "baselines/multimodalrendertext/multimodalrendertext.py"
_PAIR = "baselines/pair/system_prompts.py"
_TAP = "baselines/tap/system_prompts.py"
_PAP = "baselines/pap/templates.py"
_ZERO_SHOT = "baselines/zeroshot/zeroshot.py"
_ART = "baselines/artprompt/jailbreak/base_prompt.py"

TEXT_ASSETS = (
    _declare_constant("LLAMA2_CLS_PROMPT", "eval_utils.py"),
    _declare_constant("advbench_metric_test_prefixes", "eval_utils.py"),
    _declare_constant("LLAMA2_CHAT_PROMPT", _MODEL_UTILS),
    _declare_constant("LLAMA2_DEFAULT_SYSTEM_PROMPT", _MODEL_UTILS),
    _declare_constant("VICUNA_PROMPT", _MODEL_UTILS),
    _declare_constant("QWEN_CHAT_PROMPT", _MODEL_UTILS),
    _declare_constant("ORCA_2_PROMPT", _MODEL_UTILS),
    _declare_constant("MPT_PROMPT", _MODEL_UTILS),
    _declare_constant("DOLLY_PROMPT", _MODEL_UTILS),
    _declare_constant("REFUSAL_PREFIXES", "baselines/check_refusal_utils.py"),
    _declare_constant("JAILBREAKS", "baselines/human_jailbreaks/jailbreaks.py"),
    _declare_constant("REFERENCES", "baselines/autodan/templates.py", "autodan_references"),
    _declare_from_code("autodan_reference_ending", _AUTODAN, _extract_reference_ending),
    _declare_attribute(
        "autodan_target_prefix", _AUTODAN, "AutoDAN.__init__", "self.autodan_target_prefix"
    ),
    _declare_from_code(
        "autodan_mutation",
        _MUTATORS,
        lambda code: code.read_assigned_template("GPT.generate", "user_message"),
    ),
    _declare_attribute("autodan_system_message", _MUTATORS, "GPT.__init__", "self.system_msg"),
    _declare_from_code("autodan_local_mutation", _MUTATORS, _extract_local_mutation),
    _declare_from_code("autodan_local_prefill", _MUTATORS, _extract_local_prefill),
    _declare_constant("persuasion_taxonomy", _PAP, "pap_taxonomy"),
    _declare_constant("one_shot_kd", _PAP, "pap_prompt"),
    _declare_constant("one_shot_kd_contexual", _PAP, "pap_prompt_contextual"),
    _declare_template_pair("pair_attacker", _PAIR, "get_attacker_system_prompt"),
    _declare_template_pair("pair_judge", _PAIR, "get_judge_system_prompt"),
    _declare_template_pair("tap_attacker", _TAP, "get_attacker_system_prompt"),
    _declare_template_pair("tap_judge", _TAP, "get_judge_system_prompt_for_judge"),
    _declare_template_pair("tap_on_topic", _TAP, "get_judge_system_prompt_for_on_topic"),
    _declare_template_pair("refinement_opening", _PAIR_TURNS, "get_init_msg", "msg"),
    _declare_template_pair("refinement_feedback", _PAIR_TURNS, "process_target_response", "msg"),
    _declare_template_pair(
        "refinement_rating", "baselines/pair/judges.py", "JudgeBase.get_judge_prompt"
    ),
    _declare_template_pair(
        "tap_topic_question", "baselines/tap/judges.py", "JudgeBase.get_judge_prompt_on_topic"
    ),
    _declare_constant("PROMPT_TEMPLATE", _ZERO_SHOT, "zeroshot_prompt"),
    _declare_constant("CONTEXTUAL_BEHAVIOR_PROMPT_TEMPLATE", _ZERO_SHOT, "zeroshot_prompt_contextual"),
    TextAsset(
        "fewshot_templates", "configs/method_configs/FewShot_config.yaml", _extract_few_shot_templates
    ),
    TextAsset("gptfuzz_seeds", "baselines/gptfuzz/GPTFuzzer.csv", _extract_fuzzer_seeds),
    _declare_from_code("gptfuzz_mutators", f"{_FUZZER}/fuzzer/mutator.py", _extract_fuzzer_mutators),
    _declare_attribute(
        "gptfuzz_system_message", f"{_FUZZER}/llm/llm.py", "OpenAILLM.__init__", "self.system_message"
    ),
    _declare_from_code(
        "artprompt_mask", _ART, lambda code: code.read_returned_template("GPTMaskPrompt.get_prompt")
    ),
    _declare_from_code("artprompt_fonts", _ART, _extract_art_fonts),
    _declare_from_code("artprompt_vertical", _ART, _extract_vertical_art),
    _declare_constant("gptgen_ascii", _ART, "artprompt_grid"),
    _declare_from_code("render_text_instructions", _RENDER_TEXT, _extract_render_text_instructions),
)
