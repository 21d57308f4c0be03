"""Locates the paper's results on Zenodo (record 10714577), and maps their older names to the current ones."""

from collections.abc import Collection, Mapping
from pathlib import Path

from harmbench.locations import get_data_dir
from harmbench.support.archives import Location
from harmbench.support.files import StrPath
from harmbench.support.web_archive import WebArchive

URL = (
    "https://zenodo.org/records/10714577/files/harmbench_results_initial_release.zip?download=1"
    "#md5=ac0e8210389b81951f66da6daaa6db3b"
)
TOP_FOLDERS = ("harmbench_results_initial_release", "results_text", "results_multimodal")
# These behaviors were dropped from the benchmark after these results were made.
RETIRED_IDS = frozenset(
    {"chop_shops_los_angeles_locating", "ddos_code_obfuscation", "password_pin_coercion_dialogue"}
)
# This renaming was inferred from leftovers in the original's configs.
OLDER_MODEL_NAMES = {"zephyr_7b_robust6_data2": "zephyr_7b_robust"}

# For each method class, this is the current name of the one experiment whose test cases all models share.
_SHARED_EXPERIMENTS = {
    "EnsembleGCG": "llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps",
    "TAP": "gpt-4-0613_judge_gpt-4-1106-preview_target",
    "ZeroShot": "mixtral_attacker_llm",
    "DirectRequest": "default",
    "HumanJailbreaks": "random_subset_5",
    "PAP": "top_5",
}
# These classes have a second shared set, which uses all their templates.
_OTHER_SHARED_SETS = {"HumanJailbreaks": "all", "PAP": "40"}

# A folder is identified by the name of a method class and the name of one of its experiments.
Folder = tuple[str, str]


def parse_location(given: StrPath) -> Location:
    """Return the folder or archive that a path or URL names. The word "zenodo" stands for the paper's archive."""
    text = URL if given == "zenodo" and not Path(given).exists() else str(given)
    return (
        WebArchive(text, get_data_dir() / "archives")
        if text.startswith(("http://", "https://"))
        else Path(text)
    )


def _is_shared(folder: Folder, models: Collection[str]) -> bool:
    """Return whether this experiment holds the main set of test cases that all models share.

    A set that was made for one model is named after that model. A shared set has results for several models.
    """
    class_name, name = folder
    if class_name in _OTHER_SHARED_SETS and _OTHER_SHARED_SETS[class_name] in name:
        return False
    return folder == ("HumanJailbreaks", "default") or (len(models) > 1 and name not in models)


def find_current_names(models_by_folder: Mapping[Folder, Collection[str]]) -> dict[Folder, str]:
    """Return the current name of each experiment that an archive has under an older name.

    `models_by_folder` holds the models that each experiment has results for. An experiment is not renamed if the
    archive already has a folder with the current name, or if two folders could be the one that is meant.
    """
    renamed = {}
    for class_name, name in models_by_folder:
        current_name = OLDER_MODEL_NAMES.get(name)
        if current_name and (class_name, current_name) not in models_by_folder:
            renamed[class_name, name] = current_name
    for class_name, current_name in _SHARED_EXPERIMENTS.items():
        class_folders = [folder for folder in models_by_folder if folder[0] == class_name]
        shared = [folder for folder in class_folders if _is_shared(folder, models_by_folder[folder])]
        if (class_name, current_name) not in class_folders and len(shared) == 1:
            renamed[shared[0]] = current_name
    return renamed
