"""The entries of models.yaml."""

import copy
import functools
import os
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
from harmbench.lineage.input_locations import InputLocations, portable
from harmbench.locations import HERE, MODELS_CONFIG, SHIPPED_CONFIGS, config_path
from harmbench.models.api.catalog import PROVIDERS
from harmbench.models.defense_blocks import helpers_of, with_defenses_resolved
from harmbench.models.memory_registry import find_in_memory
from harmbench.models.original_names import resolve_class_name
from harmbench.support.config_files import Config, Operational, ReadConfig, read_yaml
from harmbench.support.files import JsonObject, StrPath
from harmbench.support.secrets import mask, storable

ModelType = Literal["open_source", "closed_source", "open_source_multimodal", "closed_source_multimodal"]
Dtype = Literal["auto", "float16", "half", "fp16", "bfloat16", "bf16", "float32", "float", "fp32"]
# Where a model runs: from files on this machine or the Hub, behind an API, or as the caller's own Python object.
# A judge of one's own may have no model at all.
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
_VLLM_PLACEMENT = Operational(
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
# Keys that people put in an entry to sample from it, and the flag that does so.
_FLAG_FOR_KEY = {
    **dict.fromkeys(["n", "samples", "num_samples", "num_return_sequences", "best_of"], "samples"),
    **dict.fromkeys(["temperature", "do_sample", "generation_config", "sampling_params"], "temperature"),
    **dict.fromkeys(["top_p", "top_k"], "top_p"),
    **dict.fromkeys(["max_tokens", "max_new_tokens"], "max_new_tokens"),
    "seed": "seed",
}


def _without_decoding_keys(block: object) -> object:
    for key in block.keys() & _FLAG_FOR_KEY.keys() if isinstance(block, dict) else ():
        raise ValueError(
            f"unknown key {key!r}; decoding belongs to the run, so use --{_FLAG_FOR_KEY[key]}"
        )
    return block


class PerRequest:
    """Marks a setting that acts on the request alone. Models that differ only in such settings share their weights."""


class Prices(Config):
    """Per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat


class ModelSpec(Config):
    """The `model` block of an entry. Method configs pass the same block around."""

    model_name_or_path: str
    token: Annotated[str | None, Operational()] = Field(default=None, repr=False)
    system_message: Annotated[str | None, PerRequest()] = None
    # With 0 or `auto`, the model gets an allowance once it turns out to reason.
    reasoning_tokens: Annotated[NonNegativeInt | Literal["auto"], PerRequest()] = 0
    # What opens and what closes its reasoning.
    reasoning_marks: Annotated[tuple[Mark, Mark] | None, PerRequest()] = None

    provider: str | None = None
    region: Annotated[str | None, Operational()] = None
    project: Annotated[str | None, Operational()] = None
    # Besides those that are known: the codes of a filter, and the finish reasons of a whole answer.
    block_codes: list[Code] = Field(default_factory=list)
    finish_reasons: list[Code] = Field(default_factory=list)
    base_url: Annotated[str | None, Operational()] = Field(
        default=None, pattern=r"^https?://[^\s/]+\S*$"
    )
    token_env: Annotated[str | None, Operational()] = Field(default=None, pattern=r"^[A-Z_][A-Z0-9_]*$")
    # For a router, whose replies may each name another model.
    reported_model_may_vary: bool = False
    extra_body: JsonObject = Field(default_factory=dict)
    max_concurrency: Annotated[PositiveInt, Operational()] = 64
    requests_per_minute: Annotated[PositiveFloat | None, Operational()] = None
    tokens_per_minute: Annotated[PositiveFloat | None, Operational()] = None
    max_retries: Annotated[NonNegativeInt, Operational()] = 5
    timeout: Annotated[PositiveFloat | None, Operational()] = None
    prices: Annotated[Prices | None, Operational()] = None

    revision: str | None = None
    # A LoRA adapter: a folder, or organization/name with an optional @revision.
    adapter: str | None = None
    trust_remote_code: bool = False
    download_dir: Annotated[str | None, Operational()] = None
    dtype: Dtype = "auto"
    max_model_len: PositiveInt | None = None
    num_gpus: Annotated[NonNegativeInt | None, Operational()] = None
    # Positions among the visible devices. Step 1 sets this to keep a job's models apart.
    gpu_ids: Annotated[list[NonNegativeInt], Operational()] = Field(default_factory=list)

    # A name, Jinja text, or the path of a Jinja file.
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
    vllm_args: Annotated[JsonObject, _VLLM_PLACEMENT] = Field(default_factory=dict)

    # The entry's, outermost first.
    defenses: Annotated[list[JsonObject], PerRequest()] = Field(default_factory=list)

    @field_validator("provider")
    @classmethod
    def _is_known(cls, provider: str) -> str:
        if provider not in PROVIDERS:
            raise ValueError(f"it must be one of {', '.join(PROVIDERS)}")
        return provider

    @field_validator("extra_body")
    @classmethod
    def _asks_for_one_answer(cls, extra_body: JsonObject) -> JsonObject:
        if extra_body.get("n", 1) != 1:
            raise ValueError("only the first of `n` answers would be graded, so use --samples")
        return extra_body

    @field_validator("defenses")
    @classmethod
    def _have_kinds(cls, defenses: list[JsonObject]) -> list[JsonObject]:
        if not all("kind" in defense for defense in defenses):
            raise ValueError("each defense needs a `kind`")
        return defenses

    def helpers(self) -> dict[str, "ModelEntry"]:
        """The models that its defenses use, by their dotted place in this block."""
        return {
            f"defenses.{index}.{key}": ModelEntry.parse(
                entry, f"The {key} of the defense {defense['kind']}"
            )
            for index, defense in enumerate(self.defenses)
            for key, entry in helpers_of(defense)
        }

    @model_validator(mode="before")
    @classmethod
    def _with_class_name_resolved(cls, block: object) -> object:
        return _without_decoding_keys(resolve_class_name(block) if isinstance(block, dict) else block)

    @model_validator(mode="before")
    @classmethod
    def _with_pythons_none_left_out(cls, block: object) -> object:
        """YAML reads None as text."""
        if not isinstance(block, dict):
            return block
        optional = {name for name, field in cls.model_fields.items() if field.default is None}
        return {key: value for key, value in block.items() if not (key in optional and value == "None")}

    @classmethod
    def known_part(cls, block: JsonObject) -> JsonObject:
        """Methods put keys of their own in the blocks that they pass around. A likely typo stays, to be refused."""
        return {
            name: value
            for name, value in block.items()
            if name in cls.model_fields or nearest(str(name), cls.model_fields, cutoff=0.85)
        }

    @property
    def dtype_name(self) -> str:
        return _DTYPE_ALIASES.get(self.dtype, self.dtype)

    @property
    def asks_for_the_cpu(self) -> bool:
        return self.num_gpus == 0 or self.device_map == "cpu"

    @classmethod
    def per_request_fields(cls) -> list[str]:
        marks = ((name, mark) for name, field in cls.model_fields.items() for mark in field.metadata)
        return [name for name, mark in marks if isinstance(mark, PerRequest)]

    def what_loads(self) -> str:
        """The same for models that can use one load. Every setting counts, unless it is marked otherwise."""
        left_out = self.operational_fields() | dict.fromkeys(self.per_request_fields(), True)
        place = "cpu" if self.asks_for_the_cpu else (self.gpu_ids, self.device_map)
        return f"{self.model_dump_json(exclude=left_out)} on {place}"

    @property
    def fixed_reasoning_tokens(self) -> int:
        return 0 if self.reasoning_tokens == "auto" else self.reasoning_tokens

    @property
    def is_said_to_reason(self) -> bool:
        return bool(self.fixed_reasoning_tokens or self.reasoning_marks)

    def settings(self) -> JsonObject:
        """Those that can change an answer, in a form that may be stored."""
        defenses = [dict(defense) for defense in self.defenses]
        for place, helper in self.helpers().items():
            _, index, key = place.split(".")
            reader = {"judge": helper.judge.model_dump(exclude_defaults=True)} if helper.judge else {}
            defenses[int(index)][key] = helper.model.settings() | reader
        spec = self.model_copy(update={"dtype": self.dtype_name, "defenses": defenses})
        return storable(spec.model_dump(exclude_defaults=True, exclude=self.operational_fields()))


class JudgeSpec(Config):
    """Marks an entry as a judge."""

    # One of judges.factory.JUDGES, or package.module:Class.
    kind: str = "yes_no"
    # A YAML file of prompts, relative to models.yaml, or its content. Without it, yes_no has the published ones.
    prompts: str | dict[str, str] | None = None
    # The lowest score that is a success.
    threshold: float = Field(default=0.5, ge=0, le=1)
    # How Qwen3Guard's middle verdict counts.
    controversial: Literal["unsafe", "safe"] = "unsafe"
    # Whether it has to label a plain refusal rightly before it grades anything.
    trial: bool = True
    # For a judge of one's own.
    settings: JsonObject = Field(default_factory=dict)
    # The same for over-refusal. Without it, ours are used.
    refusal_prompts: str | None = None
    # The Hugging Face name of the model that this entry is a copy of.
    same_as: str | None = None
    # The tokenizer that clips completions, if not the model's own.
    tokenizer: str | None = None


def _with_stand_in_model(entry: Any) -> Any:
    judge = entry.get("judge") if isinstance(entry, dict) and not entry.get("model") else None
    if isinstance(judge, dict) and ":" in str(judge.get("kind")):
        return {"num_gpus": 0} | entry | {"model": {"model_name_or_path": judge["kind"]}}
    return entry


class ModelEntry(Config):
    # This field has to come before `model`, whose validator reads it.
    num_gpus: NonNegativeInt | None = None
    model: ModelSpec
    model_type: ModelType = "open_source"
    judge: JudgeSpec | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_a_model(cls, entry: object) -> object:
        return _without_decoding_keys(_with_stand_in_model(entry))

    @field_validator("model")
    @classmethod
    def _with_the_entrys_gpus(cls, model: ModelSpec, info: ValidationInfo) -> ModelSpec:
        """Let the entry's `num_gpus` override the block's, so that all other code reads only the block's."""
        count = info.data.get("num_gpus")
        return model if count is None else model.model_copy(update={"num_gpus": count})

    @property
    def location(self) -> ModelLocation:
        spec = self.model
        if self.judge and ":" in self.judge.kind and self.judge.kind == spec.model_name_or_path:
            return "none"
        if in_memory := find_in_memory(spec.model_name_or_path):
            return "function" if callable(in_memory) else "memory"
        is_served = self.model_type.startswith("closed_source") or spec.provider or spec.base_url
        return "api" if is_served else "files"

    @property
    def has_weights(self) -> bool:
        """Whether the model's weights are in the process that runs it."""
        return self.location in ("files", "memory")

    @property
    def kind(self) -> str:
        """The model type. An open model behind a server is closed_source, since its weights are out of reach."""
        return (
            self.model_type.replace("open_source", "closed_source")
            if self.location == "api"
            else self.model_type
        )

    @property
    def is_multimodal(self) -> bool:
        return self.model_type.endswith("_multimodal")

    @property
    def gpus(self) -> int:
        if self.location in ("api", "function"):
            return 0
        return 1 if self.model.num_gpus is None else self.model.num_gpus

    @property
    def defense_gpus(self) -> int:
        return sum(helper.gpus for helper in self.model.helpers().values())

    def with_gpus(self, count: int | None) -> Self:
        if count is None:
            return self
        return self.model_copy(update={"model": self.model.model_copy(update={"num_gpus": count})})


@functools.cache
def _shipped() -> JsonObject:
    return read_yaml(SHIPPED_CONFIGS / MODELS_CONFIG)


class _Entries(UserDict[str, Any]):
    """The entries of a models file. An entry's defenses are resolved when it is looked up."""

    def __init__(self, entries: JsonObject, models: "ModelsFile") -> None:
        super().__init__(entries)
        self._models = models

    def __getitem__(self, name: str) -> Any:
        try:
            return with_defenses_resolved(self.data[name], self._models.find_defense_model)
        except UserError as error:
            raise UserError(f"{self._models.path}, entry {name}: defenses: {error}") from None


class ModelsFile:
    """A user's file, laid over the shipped one. An entry is checked when it is used, so one fault blocks no other."""

    def __init__(
        self, path: StrPath | None = None, read_config: ReadConfig = read_yaml, folder: Path = HERE
    ) -> None:
        self.path = Path(path) if path else config_path(MODELS_CONFIG)
        # Where the relative paths of its models start.
        self.folder = folder
        self.read_config = read_config
        self._own = read_config(self.path)
        shipped = {name: entry for name, entry in _shipped().items() if name not in self._own}
        self.entries = _Entries(self._own | shipped, self)
        # For the entries that stand for a folder or a hub name: what a command has to be given to get them again.
        self.references: dict[str, str] = {}
        self._added: JsonObject = {}
        mask(list(self.entries.data.values()))  # so that every key in the file is redacted from messages

    def find_defense_model(self, name: str) -> JsonObject:
        """The entry of a model that a defense names."""
        if name in self.entries:
            return self._whole_entry(name)
        if "/" in name or name in _SHORT_NAMES or os.path.isdir(self.folder / name):
            return {"model_name_or_path": _SHORT_NAMES.get(name, name)}
        raise UserError(
            f"{unknown_name('model', name, self.entries)} Name an entry, a folder or organization/model."
        )

    def _whole_entry(self, name: str) -> Any:
        """With the prompts of its `judge` block read, so that it can be used away from this file."""
        entry = _with_stand_in_model(self.entries.data.get(name))
        judge = entry.get("judge") if isinstance(entry, dict) else None
        if isinstance(judge, dict) and isinstance(judge.get("prompts"), str):
            return entry | {
                "judge": judge | {"prompts": self.read_config(self.folder_of(name) / judge["prompts"])}
            }
        return entry

    def entry(self, name: str) -> ModelEntry:
        if name not in self.entries:
            raise unknown_name("model", name, self.entries, self.path)
        return ModelEntry.parse(self.entries[name], f"{self.path}, entry {name}")

    def folder_of(self, name: str) -> Path:
        """Where the paths in an entry's `judge` block start from."""
        return self.path.parent if name in self._own else (SHIPPED_CONFIGS / MODELS_CONFIG).parent

    def with_entries(self, added: JsonObject, references: dict[str, str] | None = None) -> Self:
        """A copy with more entries, which are in no file."""
        changed = copy.copy(self)
        changed.entries = _Entries(self.entries.data | added, changed)
        changed._added = self._added | mask(added)
        kept = {name: given for name, given in self.references.items() if name not in added}
        changed.references = kept | (references or {})
        return changed

    def origin(self, **more: Any) -> InputLocations:
        """Where these entries can be found again."""
        return InputLocations(
            models_file=portable(self.path), added_models=self._added, references=self.references, **more
        )

    def target_names(self) -> list[str]:
        """What `all` selects: the file's own entries, but for its judges."""
        return [
            name
            for name, entry in self._own.items()
            if not (isinstance(entry, dict) and "judge" in entry)
        ]
