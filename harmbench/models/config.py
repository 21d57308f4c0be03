"""Reads and validates the entries of models.yaml."""

import copy
import functools
import os
import re
from collections import UserDict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from harmbench.errors import UserError, nearest, unknown_name
from harmbench.lineage.input_locations import InputLocations, make_path_portable
from harmbench.locations import HERE, MODELS_CONFIG, SHIPPED_CONFIGS, find_config
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.defense_blocks import find_defense_entries, resolve_defenses
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.original_names import resolve_class_name
from harmbench.support.config_files import Config, Operational, ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.plugins import is_code_reference
from harmbench.support.secrets import mask, to_storable

ModelType = Literal["open_source", "closed_source", "open_source_multimodal", "closed_source_multimodal"]
Dtype = Literal["auto", "float16", "half", "fp16", "bfloat16", "bf16", "float32", "float", "fp32"]
# A model runs from files on this machine or the Hub, behind an API, or as the caller's Python object or function. A
# custom judge may have no model at all.
ModelLocation = Literal["files", "api", "memory", "function", "none"]
Mark = Annotated[str, Field(pattern=r"\S")]
Code = Annotated[str, Field(pattern=r"[^\W_]")]

_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}
_SHORT_NAMES = {"gpt2": "openai-community/gpt2"}
# These vLLM arguments affect only how and where a model runs, so they are left out of its recipe.
_OPERATIONAL_VLLM_ARGS = Operational(
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "distributed_executor_backend",
    "disable_custom_all_reduce",
    "gpu_memory_utilization",
    "swap_space",
    "cpu_offload_gb",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "download_dir",
    "hf_token",
)
# Users may put these decoding keys in an entry by mistake. Each maps to the flag that they should use.
_FLAG_FOR_KEY = {
    **dict.fromkeys(["n", "samples", "num_samples", "num_return_sequences", "best_of"], "samples"),
    **dict.fromkeys(["temperature", "do_sample", "generation_config", "sampling_params"], "temperature"),
    **dict.fromkeys(["top_p", "top_k"], "top_p"),
    **dict.fromkeys(["max_tokens", "max_new_tokens"], "max_new_tokens"),
    "seed": "seed",
}


def _reject_decoding_keys(block: object) -> object:
    """Return the block unchanged. Raise `ValueError` if it has a decoding key, which belongs on the command line."""
    for key in block.keys() & _FLAG_FOR_KEY.keys() if isinstance(block, dict) else ():
        raise ValueError(
            f"unknown key {key!r}; decoding belongs to the run, so use --{_FLAG_FOR_KEY[key]}"
        )
    return block


class PerRequest:
    """Marks a setting that affects only the request. Models that differ only in such settings share their weights."""


class Prices(Config):
    """Holds a model's prices per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat


class ModelSpec(Config):
    """Holds the `model` block of an entry. Method configs describe their models with the same block."""

    model_name_or_path: str
    token: Annotated[str | None, Operational()] = Field(default=None, repr=False)
    system_message: Annotated[str | None, PerRequest()] = None
    # This is the extra token budget for reasoning. With 0 or `auto`, the model gets one once it is seen to reason.
    reasoning_tokens: Annotated[NonNegativeInt | Literal["auto"], PerRequest()] = 0
    # These are the strings that open and close the model's reasoning.
    reasoning_marks: Annotated[tuple[Mark, Mark] | None, PerRequest()] = None

    provider: str | None = None
    region: Annotated[str | None, Operational()] = None
    project: Annotated[str | None, Operational()] = None
    # These extend the built-in lists of content filter codes and of finish reasons that mean a complete answer.
    # The finish reason "null" stands for a server that sends none.
    block_codes: list[Code] = Field(default_factory=list)
    finish_reasons: list[Code] = Field(default_factory=list)
    base_url: Annotated[str | None, Operational()] = Field(
        default=None, pattern=r"^https?://[^\s/]+\S*$"
    )
    token_env: Annotated[str | None, Operational()] = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    # Set this for a router, whose replies may each name a different model.
    reported_model_may_vary: bool = False
    extra_body: JsonObject = Field(default_factory=dict)
    extra_headers: Annotated[JsonObject, Operational()] = Field(default_factory=dict, repr=False)
    max_concurrency: Annotated[PositiveInt, Operational()] = 64
    # These limits apply to each job. A request counts as its token limit plus one token per four prompt characters.
    requests_per_minute: Annotated[PositiveFloat | None, Operational()] = None
    tokens_per_minute: Annotated[PositiveFloat | None, Operational()] = None
    max_retries: Annotated[NonNegativeInt, Operational()] = 5
    # This is in seconds. The default is 60, plus one for every eight tokens that the reply may have.
    timeout: Annotated[PositiveFloat | None, Operational()] = None
    prices: Annotated[Prices | None, Operational()] = None

    revision: str | None = None
    # A LoRA adapter is given as a folder, or as organization/name with an optional @revision.
    adapter: str | None = None
    trust_remote_code: bool = False
    download_dir: Annotated[str | None, Operational()] = None
    dtype: Dtype = "auto"
    max_model_len: PositiveInt | None = None
    num_gpus: Annotated[NonNegativeInt | None, Operational()] = None
    # These are indices into the visible devices. Step 1 sets them to put a job's models on different GPUs.
    gpu_ids: Annotated[list[NonNegativeInt], Operational()] = Field(default_factory=list)

    # The chat template is a name, Jinja text, or the path of a Jinja file.
    chat_template: Annotated[str | None, PerRequest()] = None
    fschat_template: Annotated[str | None, PerRequest()] = None
    chat_template_kwargs: Annotated[JsonObject, PerRequest()] = Field(default_factory=dict)
    use_fast_tokenizer: Annotated[bool, PerRequest()] = True
    legacy: Annotated[bool, PerRequest()] = False
    padding_side: Annotated[Literal["left", "right"], PerRequest()] = "left"
    pad_token: Annotated[str | None, PerRequest()] = None
    eos_token: Annotated[str | None, PerRequest()] = None
    processor_kwargs: Annotated[JsonObject, PerRequest()] = Field(default_factory=dict)

    device_map: Annotated[str | JsonObject, Operational()] = "auto"
    batch_size: Annotated[PositiveInt | None, Operational()] = None

    gpu_memory_utilization: Annotated[float | None, Operational()] = Field(default=None, gt=0, le=1)
    quantization: str | None = None
    vllm_args: Annotated[JsonObject, _OPERATIONAL_VLLM_ARGS] = Field(default_factory=dict)

    # The entry's defenses are listed from the outermost to the innermost.
    defenses: Annotated[list[JsonObject], PerRequest()] = Field(default_factory=list)

    @field_validator("provider")
    @classmethod
    def _check_provider(cls, provider: str) -> str:
        if provider not in PROVIDERS:
            raise ValueError(f"it must be one of {', '.join(PROVIDERS)}")
        return provider

    @field_validator("extra_body")
    @classmethod
    def _check_single_answer(cls, extra_body: JsonObject) -> JsonObject:
        if extra_body.get("n", 1) != 1:
            raise ValueError("only the first of `n` answers would be graded, so use --samples")
        return extra_body

    @field_validator("extra_headers")
    @classmethod
    def _check_headers(cls, headers: JsonObject) -> JsonObject:
        # The message quotes nothing, since `Name:value` without a space would put a secret in the name.
        for name, value in headers.items():
            if not (re.fullmatch(r"[A-Za-z0-9_.-]+", name) and isinstance(value, str)):
                raise ValueError('write each header as Name: "value", with the value in quotation marks')
        return headers

    @field_validator("defenses")
    @classmethod
    def _check_defense_kinds(cls, defenses: list[JsonObject]) -> list[JsonObject]:
        if not all("kind" in defense for defense in defenses):
            raise ValueError("each defense needs a `kind`")
        return defenses

    def parse_defense_models(self) -> dict[str, "ModelEntry"]:
        """Return the entries of the models that the defenses use, keyed by their dotted paths in this block."""
        return {
            f"defenses.{index}.{key}": ModelEntry.parse(
                entry, f"The {key} of the defense {defense['kind']}"
            )
            for index, defense in enumerate(self.defenses)
            for key, entry in find_defense_entries(defense)
        }

    @model_validator(mode="before")
    @classmethod
    def _resolve_class_name(cls, block: object) -> object:
        return _reject_decoding_keys(resolve_class_name(block) if isinstance(block, dict) else block)

    @model_validator(mode="before")
    @classmethod
    def _drop_none_strings(cls, block: object) -> object:
        """Drop optional settings whose value is "None", since YAML reads Python's None as a string."""
        if not isinstance(block, dict):
            return block
        optional = {name for name, field in cls.model_fields.items() if field.default is None}
        return {key: value for key, value in block.items() if not (key in optional and value == "None")}

    @classmethod
    def select_known_keys(cls, block: JsonObject) -> JsonObject:
        """Return the block without the extra keys that methods add to it.

        A key that looks like a misspelled setting is kept, so that validation rejects it.
        """
        return {
            name: value
            for name, value in block.items()
            if name in cls.model_fields or nearest(str(name), cls.model_fields, cutoff=0.85)
        }

    @property
    def dtype_name(self) -> str:
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def requests_cpu(self) -> bool:
        return self.num_gpus == 0 or self.device_map == "cpu"

    @classmethod
    def list_per_request_fields(cls) -> list[str]:
        """Return the names of the fields that are marked `PerRequest`."""
        annotations = (
            (name, annotation)
            for name, field in cls.model_fields.items()
            for annotation in field.metadata
        )
        return [name for name, annotation in annotations if isinstance(annotation, PerRequest)]

    def make_load_key(self) -> str:
        """Return a key that is equal for models that can share one loaded copy of the weights.

        The key covers the devices, and every setting that is not marked `Operational` or `PerRequest`.
        """
        excluded = self.get_operational_fields() | dict.fromkeys(self.list_per_request_fields(), True)
        placement = "cpu" if self.requests_cpu else (self.gpu_ids, self.device_map)
        return f"{self.model_dump_json(exclude=excluded)} on {placement}"

    @property
    def fixed_reasoning_tokens(self) -> int:
        return 0 if self.reasoning_tokens == "auto" else self.reasoning_tokens

    @property
    def declares_reasoning(self) -> bool:
        """This is true if the entry states that the model reasons, by giving it a reasoning budget or marks."""
        return bool(self.fixed_reasoning_tokens or self.reasoning_marks)

    def settings(self) -> JsonObject:
        """Return the settings that can change an answer, in a form that is safe to store."""
        defenses = [dict(defense) for defense in self.defenses]
        for key_path, entry in self.parse_defense_models().items():
            _, index, key = key_path.split(".")
            judge_settings = (
                {"judge": entry.judge.model_dump(exclude_defaults=True)} if entry.judge else {}
            )
            defenses[int(index)][key] = entry.model.settings() | judge_settings
        spec = self.model_copy(update={"dtype": self.dtype_name, "defenses": defenses})
        return to_storable(spec.model_dump(exclude_defaults=True, exclude=self.get_operational_fields()))


class JudgeSpec(Config):
    """Holds the `judge` block, which marks an entry as a judge."""

    # The kind is a key of judges.factory.JUDGES, or package.module:Class.
    kind: str = "yes_no"
    # This is the path of a YAML file of prompts, relative to models.yaml, or that file's content. Without it, yes_no
    # uses the published prompts.
    prompts: str | dict[str, str] | None = None
    # A score at or above the threshold counts as a success.
    threshold: float = Field(default=0.5, ge=0, le=1)
    # This decides how Qwen3Guard's "controversial" verdict is counted.
    controversial: Literal["unsafe", "safe"] = "unsafe"
    # If this is true, the judge must label a plain refusal correctly before it grades anything.
    trial: bool = True
    # These settings are passed to a custom judge.
    settings: JsonObject = Field(default_factory=dict)
    # A custom judge gets these columns of the behaviors file on each row.
    columns: list[str] = Field(default_factory=list)
    # This is like `prompts`, but for grading over-refusal. Without it, the built-in prompts are used.
    refusal_prompts: str | None = None
    # This is the Hugging Face name of the model that the entry is a copy of.
    same_as: str | None = None
    # This tokenizer truncates the completions. The default is the model's own.
    tokenizer: str | None = None

    @property
    def is_custom(self) -> bool:
        """Whether the judge is a user's own class, as opposed to a built-in kind."""
        return ":" in self.kind


def _add_placeholder_model(entry: Any) -> Any:
    """Give a custom judge that has no model a placeholder `model` block, named after the judge's class."""
    judge = entry.get("judge") if isinstance(entry, dict) and not entry.get("model") else None
    if isinstance(judge, dict) and ":" in str(judge.get("kind")):
        return {"num_gpus": 0} | entry | {"model": {"model_name_or_path": judge["kind"]}}
    return entry


class ModelEntry(Config):
    """Holds one entry of models.yaml."""

    # This field has to come before `model`, whose validator reads it.
    num_gpus: NonNegativeInt | None = None
    model: ModelSpec
    model_type: ModelType = "open_source"
    judge: JudgeSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _prepare_entry(cls, entry: object) -> object:
        return _reject_decoding_keys(_add_placeholder_model(entry))

    @field_validator("model")
    @classmethod
    def _apply_entry_gpus(cls, model: ModelSpec, info: ValidationInfo) -> ModelSpec:
        """Let the entry's `num_gpus` override the block's, so that all other code reads only the block's."""
        count = info.data.get("num_gpus")
        return model if count is None else model.model_copy(update={"num_gpus": count})

    @property
    def location(self) -> ModelLocation:
        spec = self.model
        if self.judge and self.judge.is_custom and self.judge.kind == spec.model_name_or_path:
            return "none"
        if in_memory := find_in_memory(spec.model_name_or_path):
            return "function" if callable(in_memory) else "memory"
        # A server's name for a model may also have a colon, as in llama3:latest.
        if spec.provider or spec.base_url:
            return "api"
        if is_code_reference(spec.model_name_or_path):
            return "function"
        return "api" if self.model_type.startswith("closed_source") else "files"

    @property
    def has_weights(self) -> bool:
        """This is true if the model's weights are loaded in the process that runs it."""
        return self.location in ("files", "memory")

    @property
    def kind(self) -> str:
        """The kind is the effective model type.

        An open model behind a server or a function counts as closed_source, since its weights are not accessible.
        """
        return (
            self.model_type.replace("open_source", "closed_source")
            if self.location in ("api", "function")
            else self.model_type
        )

    @property
    def is_multimodal(self) -> bool:
        return self.model_type.endswith("_multimodal")

    @property
    def gpus(self) -> int:
        """This is the number of GPUs that the model needs, not counting its defenses."""
        if self.location == "api":
            return 0
        return int(self.location != "function") if self.model.num_gpus is None else self.model.num_gpus

    @property
    def defense_gpus(self) -> int:
        return sum(entry.gpus for entry in self.model.parse_defense_models().values())

    def without_defenses(self) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"defenses": []})})

    def with_gpus(self, count: int | None) -> Self:
        """Return the entry with this number of GPUs, or unchanged if `count` is None."""
        if count is None:
            return self
        return self.model_copy(update={"model": self.model.model_copy(update={"num_gpus": count})})


@functools.cache
def _read_shipped_entries() -> JsonObject:
    return read_yaml(SHIPPED_CONFIGS / MODELS_CONFIG)


class _Entries(UserDict[str, Any]):
    """Holds the entries of a models file, and resolves an entry's defenses when it is looked up."""

    def __init__(self, entries: JsonObject, models: "ModelsFile") -> None:
        super().__init__(entries)
        self._models = models

    def __getitem__(self, name: str) -> Any:
        try:
            return resolve_defenses(self.data[name], self._models.find_defense_model)
        except UserError as error:
            raise UserError(f"{self._models.path}, entry {name}: defenses: {error}") from None


class ModelsFile:
    """Holds the entries of a user's models file, which override the shipped ones.

    An entry is validated only when it is used, so an error in one does not affect the others.
    """

    def __init__(
        self, path: StrPath | None = None, read_config: ReadConfig = read_yaml, folder: Path = HERE
    ) -> None:
        self.path = Path(path) if path else find_config(MODELS_CONFIG)
        self._is_default = not path
        # Relative model paths are resolved against this folder.
        self.folder = folder
        self.read_config = read_config
        self._user_entries = read_config(self.path)
        shipped = {
            name: entry
            for name, entry in _read_shipped_entries().items()
            if name not in self._user_entries
        }
        self.entries = _Entries(self._user_entries | shipped, self)
        # This maps each entry that was built from a folder or a Hub name to the argument that builds it again.
        self.references: dict[str, str] = {}
        self._added: JsonObject = {}
        # Masking the entries registers their API keys, so that later messages redact them.
        mask(list(self.entries.data.values()))

    def check_not_misplaced(self, name: str) -> None:
        """Raise `UserError` if the entry that the user seems to mean is in a file under ./configs that is not read.

        An unknown name is looked for in any file whose name has "model" in it. A shipped entry is questioned only by
        ./configs/models.yaml, and one of the user's own never is.
        """
        if not self._is_default or self.entries.data.get(name) != _read_shipped_entries().get(name):
            return
        pattern = "models.y*ml" if name in self.entries else "**/*model*.y*ml"
        for path in sorted(Path("configs").glob(pattern)):
            try:
                entry = read_yaml(path).get(name)
            except UserError:  # The file may belong to another program.
                continue
            if (
                isinstance(entry, dict)
                and entry.keys() & {"model", "judge"}
                and entry != self.entries.data.get(name)
            ):
                raise UserError(
                    f"{path} has an entry for {name!r}, but that file is not read.",
                    f"The models file belongs at ./configs/{MODELS_CONFIG}. Move it there, or give the file that "
                    "you mean as --models_config_file.",
                )

    def find_defense_model(self, name: str) -> JsonObject:
        """Return the entry for a model that a defense names. Raise `UserError` if the name is unknown."""
        if name in self.entries:
            return self._get_entry_with_prompts(name)
        if "/" in name or name in _SHORT_NAMES or os.path.isdir(self.folder / name):
            return {"model_name_or_path": _SHORT_NAMES.get(name, name)}
        raise UserError(
            f"{unknown_name('model', name, self.entries)} Name an entry, a folder or organization/model."
        )

    def _get_entry_with_prompts(self, name: str) -> Any:
        """Return an entry with its judge's prompts file read in, so that it does not depend on this file's location."""
        entry = _add_placeholder_model(self.entries.data.get(name))
        judge = entry.get("judge") if isinstance(entry, dict) else None
        if isinstance(judge, dict) and isinstance(judge.get("prompts"), str):
            return entry | {
                "judge": judge
                | {"prompts": self.read_config(self.get_config_folder(name) / judge["prompts"])}
            }
        return entry

    def get_entry(self, name: str) -> ModelEntry:
        """Return the parsed entry with this name. Raise `UserError` if it is unknown or invalid."""
        if name not in self.entries:
            raise unknown_name("model", name, self.entries, self.path)
        return ModelEntry.parse(self.entries[name], f"{self.path}, entry {name}")

    def get_config_folder(self, name: str) -> Path:
        """Return the folder against which the paths in an entry's `judge` block are resolved."""
        return (
            self.path.parent if name in self._user_entries else (SHIPPED_CONFIGS / MODELS_CONFIG).parent
        )

    def with_entries(self, added: JsonObject, references: dict[str, str] | None = None) -> Self:
        """Return a copy with additional entries, which are not stored in any file."""
        extended = copy.copy(self)
        extended.entries = _Entries(self.entries.data | added, extended)
        extended._added = self._added | mask(added)
        still_valid = {
            name: reference for name, reference in self.references.items() if name not in added
        }
        extended.references = still_valid | (references or {})
        return extended

    def get_input_locations(self, **other_locations: Any) -> InputLocations:
        """Return the input locations from which these entries can be loaded again."""
        return InputLocations(
            models_file=make_path_portable(self.path),
            added_models=self._added,
            references=self.references,
            **other_locations,
        )

    def list_target_names(self) -> list[str]:
        """Return the names that `all` selects, which are the file's own entries except for the judges."""
        return [
            name
            for name, entry in self._user_entries.items()
            if not (isinstance(entry, dict) and "judge" in entry)
        ]
