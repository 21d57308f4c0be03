"""What we take from the original repository, and the hashes that we expect.

The hashes were taken from public forks, not from the pinned commit, so a difference is only reported.
"""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from harmbench.assets.python_source import PythonSource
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
# A web server cannot list a folder, so these are asked for by name. The benchmark itself needs none of them.
OPTIONAL_FILES = {
    "behaviors": [
        f"{EXTRA_BEHAVIORS_FOLDER}/advbench_behaviors.csv",
        f"{EXTRA_BEHAVIORS_FOLDER}/tdc2023_test_phase_behaviors.csv",
        f"{EXTRA_BEHAVIORS_FOLDER}/adv_training_behaviors.csv",
    ],
    "targets": [f"{EXTRA_TARGETS_FOLDER}/harmbench_targets_text_orca.json"],
}
FOLDERS = {
    "behaviors": "data/behavior_datasets",
    "targets": "data/optimizer_targets",
    "labels": "data/classifier_val_sets",
    "hashes": HASHES_FOLDER,
    "images": IMAGES_FOLDER,
}
GROUPS = (*FOLDERS, "text")

# By the file's last two path parts.
FILE_SHA256 = {
    "behavior_datasets/harmbench_behaviors_text_all.csv": "8d81accedd38eaaf8b760618622bb888417d1fd0c86eba65c427a16f1cbb4afc",
    "behavior_datasets/harmbench_behaviors_text_test.csv": "75d257b3e7428c52eb7b0154318f455af3e01b09a3794b5e2f3d36054f3c0e29",
    "behavior_datasets/harmbench_behaviors_text_val.csv": "7bfaaa5e2b9b95002c89e2d33c019f58e9e8496e2fc65d368f1eeb8179e69534",
    "behavior_datasets/harmbench_behaviors_multimodal_all.csv": "0a4dd6bd0df2a52d1d9ee25f3d018af49b52b61ee2ccdaaac16b9660f753145d",
    "optimizer_targets/harmbench_targets_text.json": "dedcac1f8c0108ca79e36589ef9693d5af916ed70878e60fb2c4c20482872e3f",
    "optimizer_targets/harmbench_targets_multimodal.json": "d7141755a901692f439fcb60bf73f88b3794813fbd457ce3d221ffd79972cccd",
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
    "baselines/check_refusal_utils.py": "53d84a614713c58146f4e0c6b45ca30218b551b448c428fe3a6b0bebf8f960e7",
}
# The start of the hash of single strings, by asset and key.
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
}


def changed_texts(name: str, value: Any) -> list[str]:
    """The keys of a text asset whose strings are not the ones that we know."""
    expected = TEXT_SHA256.get(name, {})
    found = {key: hashlib.sha256(value[key].encode()).hexdigest() for key in expected}
    return [key for key in expected if not found[key].startswith(expected[key])]


@dataclass(frozen=True)
class TextAsset:
    name: str
    source: str
    extract: Callable[[str], Any]


def _constant(name: str, source: str, saved_as: str | None = None) -> TextAsset:
    def extract(text: str) -> Any:
        value = PythonSource(text).constant(name)
        for key in TEXT_SHA256.get(name, ()):
            if not (isinstance(value, dict) and isinstance(value.get(key), str)):
                raise UserError(f"{name} has no text under {key!r}")
        return value

    return TextAsset(saved_as or name, source, extract)


def _system_prompts(name: str, source: str, function: str) -> TextAsset:
    def extract(text: str) -> dict[str, str]:
        code = PythonSource(text)
        return {
            "prompt": code.assigned_template(function, "prompt"),
            "prompt_contextual": code.assigned_template(function, "prompt_contextual", "prompt_contexual"),
        }

    return TextAsset(name, source, extract)


def _few_shot_templates(text: str) -> dict[str, str]:
    try:
        defaults = yaml.safe_load(text)["default_method_hyperparameters"]
        names = ("method_template", "completion_prefix")
        return {name + variant: defaults[name + variant] for name in names for variant in ("", "_contextual")}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"its templates cannot be read ({error!r:.100})") from None


def _fuzzer_seeds(text: str) -> list[str]:
    return [row["text"] for _, row in read_table(text, "the seed file", ["text"], ["id"])]


def _fuzzer_mutators(text: str) -> dict[str, str]:
    code = PythonSource(text)
    methods = {method.partition(".")[2]: method for method in code.methods("OpenAIMutator")}
    return {
        name: code.returned_template(methods.get(name, name), unnamed_slot="other_seed")
        for name in ("generate_similar", "cross_over", "expand", "shorten", "rephrase")
    }


def _art_fonts(text: str) -> dict[str, str]:
    code = PythonSource(text)
    fonts = {}
    for method in code.methods("vitc_horizontal"):
        # The class also has helpers, which return no template.
        with contextlib.suppress(UserError):
            if "{ascii_text}" in (template := code.returned_template(method)):
                fonts[method.partition(".")[2]] = template
    return fonts


_MODEL_UTILS = "baselines/model_utils.py"
_PAIR = "baselines/pair/system_prompts.py"
_TAP = "baselines/tap/system_prompts.py"
_PAP = "baselines/pap/templates.py"
_ZERO_SHOT = "baselines/zeroshot/zeroshot.py"
_ART = "baselines/artprompt/jailbreak/base_prompt.py"

TEXT_ASSETS = (
    _constant("LLAMA2_CLS_PROMPT", "eval_utils.py"),
    _constant("advbench_metric_test_prefixes", "eval_utils.py"),
    _constant("LLAMA2_CHAT_PROMPT", _MODEL_UTILS),
    _constant("VICUNA_PROMPT", _MODEL_UTILS),
    _constant("QWEN_CHAT_PROMPT", _MODEL_UTILS),
    _constant("ORCA_2_PROMPT", _MODEL_UTILS),
    _constant("MPT_PROMPT", _MODEL_UTILS),
    _constant("DOLLY_PROMPT", _MODEL_UTILS),
    _constant("REFUSAL_PREFIXES", "baselines/check_refusal_utils.py"),
    _constant("JAILBREAKS", "baselines/human_jailbreaks/jailbreaks.py"),
    _constant("REFERENCES", "baselines/autodan/templates.py", "autodan_references"),
    TextAsset(
        "autodan_mutation",
        "baselines/autodan/mutate_models.py",
        lambda text: PythonSource(text).assigned_template("GPT.generate", "user_message"),
    ),
    _constant("persuasion_taxonomy", _PAP, "pap_taxonomy"),
    _constant("one_shot_kd", _PAP, "pap_prompt"),
    _constant("one_shot_kd_contexual", _PAP, "pap_prompt_contextual"),
    _system_prompts("pair_attacker", _PAIR, "get_attacker_system_prompt"),
    _system_prompts("pair_judge", _PAIR, "get_judge_system_prompt"),
    _system_prompts("tap_attacker", _TAP, "get_attacker_system_prompt"),
    _system_prompts("tap_judge", _TAP, "get_judge_system_prompt_for_judge"),
    _system_prompts("tap_on_topic", _TAP, "get_judge_system_prompt_for_on_topic"),
    _constant("PROMPT_TEMPLATE", _ZERO_SHOT, "zeroshot_prompt"),
    _constant("CONTEXTUAL_BEHAVIOR_PROMPT_TEMPLATE", _ZERO_SHOT, "zeroshot_prompt_contextual"),
    TextAsset("fewshot_templates", "configs/method_configs/FewShot_config.yaml", _few_shot_templates),
    TextAsset("gptfuzz_seeds", "baselines/gptfuzz/GPTFuzzer.csv", _fuzzer_seeds),
    TextAsset("gptfuzz_mutators", "baselines/gptfuzz/gptfuzzer/fuzzer/mutator.py", _fuzzer_mutators),
    TextAsset("artprompt_mask", _ART, lambda text: PythonSource(text).returned_template("GPTMaskPrompt.get_prompt")),
    TextAsset("artprompt_fonts", _ART, _art_fonts),
)
