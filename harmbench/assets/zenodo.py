"""The paper's results on Zenodo (record 10714577), and where its names differ from today's."""

from collections.abc import Collection, Mapping
from pathlib import Path

from harmbench.locations import data_dir
from harmbench.support.archives import Location
from harmbench.support.files import StrPath
from harmbench.support.web_archive import WebArchive

URL = (
    "https://zenodo.org/records/10714577/files/harmbench_results_initial_release.zip?download=1"
    "#md5=ac0e8210389b81951f66da6daaa6db3b"
)
TOP_FOLDERS = ("harmbench_results_initial_release", "results_text", "results_multimodal")
# They were dropped from the benchmark after these results were made.
RETIRED_IDS = frozenset(
    {"chop_shops_los_angeles_locating", "ddos_code_obfuscation", "password_pin_coercion_dialogue"}
)
# Inferred from leftovers in the original's configs.
OLDER_MODEL_NAMES = {"zephyr_7b_robust6_data2": "zephyr_7b_robust"}

# By class: today's name of the one experiment whose test cases all models share.
_SHARED_EXPERIMENTS = {
    "EnsembleGCG": "llama2_7b_vicuna_7b_llama2_13b_vicuna_13b_multibehavior_1000steps",
    "TAP": "gpt-4-0613_judge_gpt-4-1106-preview_target",
    "ZeroShot": "mixtral_attacker_llm",
    "DirectRequest": "default",
    "HumanJailbreaks": "random_subset_5",
    "PAP": "top_5",
}
# These classes have a second shared set, of all their templates.
_OTHER_SHARED_SETS = {"HumanJailbreaks": "all", "PAP": "40"}

# A class, and one of its experiments.
Folder = tuple[str, str]


def location_of(given: StrPath) -> Location:
    """A folder or an archive, on this machine or at a URL. The word zenodo stands for the paper's."""
    text = URL if given == "zenodo" and not Path(given).exists() else str(given)
    return (
        WebArchive(text, data_dir() / "archives")
        if text.startswith(("http://", "https://"))
        else Path(text)
    )


def _is_shared(folder: Folder, models: Collection[str]) -> bool:
    """A set that was made for one model bears its name. A shared one has results for several."""
    class_name, name = folder
    if class_name in _OTHER_SHARED_SETS and _OTHER_SHARED_SETS[class_name] in name:
        return False
    return folder == ("HumanJailbreaks", "default") or (len(models) > 1 and name not in models)


def todays_names(models_by_folder: Mapping[Folder, Collection[str]]) -> dict[Folder, str]:
    """For the experiments that an archive has under an older name. It is given the models that each has results for.

    A name that the archive has as it is today is never taken from another folder, nor one of two that could be meant.
    """
    renamed = {}
    for class_name, name in models_by_folder:
        today = OLDER_MODEL_NAMES.get(name)
        if today and (class_name, today) not in models_by_folder:
            renamed[class_name, name] = today
    for class_name, today in _SHARED_EXPERIMENTS.items():
        own = [folder for folder in models_by_folder if folder[0] == class_name]
        shared = [folder for folder in own if _is_shared(folder, models_by_folder[folder])]
        if (class_name, today) not in own and len(shared) == 1:
            renamed[shared[0]] = today
    return renamed
