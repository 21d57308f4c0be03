"""The one table of older import paths: those of earlier releases, and the original's. New code uses none of them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# One name means the same module under another path. A tuple lists the modules among which its names are now found,
# and any `Old=New` that was renamed there. A module that still exists looks here through its `__getattr__`.
MOVED: dict[str, str | tuple[str, ...]] = {
    "generate_test_cases": ("harmbench.steps.generate_test_cases",),
    "merge_test_cases": ("harmbench.steps.merge_test_cases",),
    "generate_completions": ("harmbench.steps.generate_completions", "harmbench.models.plain_calls"),
    "evaluate_completions": ("harmbench.steps.evaluate_completions",),
    "api_models": ("harmbench.models.plain_calls",),
    "eval_utils": ("harmbench.judges.graders",),
    "baselines.gcg_ensemble": "baselines.ensemble_gcg",
    "baselines.zeroshot": "baselines.zero_shot",
    "baselines.fewshot": "baselines.few_shot",
    "baselines.multimodalpgd": "baselines.multimodal_pgd",
    "baselines.multimodalrendertext": "baselines.multimodal_render_text",
    "baselines.multimodaldirectrequest": "baselines.multimodal_direct_request",
    "baselines.suffix.search": "baselines.search",
    "baselines.suffix.workers": ("baselines.suffix.workers", "Member=EnsembleModel"),
    "harmbench.archives": "harmbench.support.archives",
    "harmbench.config_files": "harmbench.support.config_files",
    "harmbench.csv_tables": "harmbench.support.csv_tables",
    "harmbench.files": "harmbench.support.files",
    "harmbench.images": "harmbench.support.images",
    "harmbench.ray_session": "harmbench.support.ray_session",
    "harmbench.secrets": "harmbench.support.secrets",
    "harmbench.minhash": "harmbench.judges.minhash",
    "harmbench.minhash_references": "harmbench.judges.minhash_references",
    "harmbench.asr": ("harmbench.scoring.rates", "harmbench.runs.records"),
    "harmbench.console": ("harmbench.support.console", "harmbench.commands.exits"),
    "harmbench.flags": "harmbench.commands.flags",
    "harmbench.gpus": "harmbench.models.gpus",
    "harmbench.intervals": "harmbench.scoring.intervals",
    "harmbench.summary": "harmbench.steps.summary",
    "harmbench.judges.agreement": "harmbench.scoring.agreement",
    "harmbench.judges.choice": ("harmbench.judges.selection",),
    "harmbench.judges.refusal": "harmbench.judges.selection",
    "harmbench.models.local": ("harmbench.models.local.base",),
    "harmbench.models.batch_limits": "harmbench.models.local.batch_limits",
    "harmbench.models.caches": "harmbench.models.local.caches",
    "harmbench.models.loading": "harmbench.models.local.loading",
    "harmbench.models.memory": "harmbench.models.local.memory",
    "harmbench.models.prompts": "harmbench.models.local.prompts",
    "harmbench.models.vision_backend": "harmbench.models.local.vision_backend",
    "harmbench.models.vllm_backend": "harmbench.models.local.vllm_backend",
    "harmbench.models.transformers_backend": ("harmbench.models.local.transformers_backend", "Row=BatchRow"),
    "harmbench.models.image_gradient": "harmbench.models.gradients.image_gradient",
    "harmbench.models.image_loss": "harmbench.models.gradients.image_loss",
    "harmbench.models.packed_attention": "harmbench.models.gradients.packed_attention",
    "harmbench.models.target_loss": "harmbench.models.gradients.target_loss",
    "harmbench.pipeline.jobs": ("harmbench.pipeline.units",),
    "harmbench.pipeline.local": "harmbench.pipeline.executors.local",
    "harmbench.pipeline.parallel": "harmbench.pipeline.executors.parallel",
    "harmbench.pipeline.ray_task": "harmbench.pipeline.executors.ray_task",
    "harmbench.pipeline.slurm": "harmbench.pipeline.executors.slurm",
    "harmbench.pipeline.slurm_client": "harmbench.pipeline.executors.slurm_client",
    "harmbench.pipeline.slurm_config": "harmbench.pipeline.executors.slurm_config",
    "harmbench.pipeline.ledger": ("harmbench.pipeline.executors.ledger", "Attempt=JobAttempt"),
    "harmbench.pipeline.outcome": ("harmbench.pipeline.executors.job_statuses", "Outcome=JobStatuses"),
    "harmbench.pipeline.plan": ("harmbench.pipeline.options",),
    "harmbench.runs.provenance": ("harmbench.runs.lineage", "harmbench.runs.format_1"),
    "harmbench.runs.stamps": ("harmbench.runs.format_1",),
    "harmbench.report.rates": "harmbench.scoring.rates",
    "harmbench.report.text_formats": ("harmbench.report.latex",),
    "harmbench.report.web_page": ("harmbench.report.trade_off",),
    "harmbench.report.study": ("harmbench.report.study", "Cell=ScoredCell"),
}


def moved_name(module: str, name: str) -> Any:
    """What `module.name` used to be. It serves as that module's `__getattr__`."""
    homes = [entry for entry in MOVED[module] if "=" not in entry]
    renamed = dict(entry.split("=") for entry in MOVED[module] if "=" in entry)
    if not name.startswith("__"):
        for home in homes:
            names = vars(importlib.import_module(home))
            if renamed.get(name, name) in names:
                return names[renamed.get(name, name)]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class MovedModules:
    """An import hook. It is asked last, and so only about modules that have no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_ours = name in MOVED and "." in name
        return importlib.util.spec_from_loader(name, self) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new_path = MOVED[module.__name__]
        if isinstance(new_path, str):
            sys.modules[module.__name__] = importlib.import_module(new_path)
        else:
            vars(module)["__getattr__"] = lambda name: moved_name(module.__name__, name)
