"""Turns `evaluate`'s methods into entries of a pipeline config."""

import inspect
from collections.abc import Mapping, Sequence

from baselines import get_method_class
from harmbench.errors import unknown_name
from harmbench.locations import SHIPPED_CONFIGS
from harmbench.pipeline.config import MethodEntry, PipelineFile
from harmbench.support.files import JsonObject


def _build_target_setting(method: str) -> JsonObject:
    """Return the setting that passes the target to a user's own method, or {} if it takes no `target_model`."""
    try:
        inspect.signature(get_method_class(method)).bind_partial(target_model=None)
    except TypeError:
        return {}
    return {"target_model": "<model_name1>['model']"}


def build_pipeline(
    methods: Sequence[str], settings: Mapping[str, Mapping[str, object]], with_demo_budgets: bool
) -> PipelineFile:
    """Return the default pipeline config with these methods' settings applied, and an entry for each custom method.

    With `with_demo_budgets`, the methods that the demo has use its entries, which run far fewer steps.
    Raise a UserError if `settings` names a method that is not in `methods`.
    """
    if unknown := settings.keys() - set(methods):
        raise unknown_name("method", min(unknown), methods, "method_settings")
    pipeline, demo = PipelineFile(), PipelineFile(SHIPPED_CONFIGS / "pipeline_configs" / "demo.yaml")
    for name in methods:
        if ":" in name:
            # A user's own method may depend on its target, so each model gets a separate experiment.
            entry = MethodEntry(class_name=name, experiment_name_template="<model_name>")
            pipeline.add(name, entry, _build_target_setting(name) | dict(settings.get(name, {})))
        else:
            entry = (demo if with_demo_budgets and name in demo.list_names() else pipeline).parse_entry(
                name
            )
            pipeline.add(name, entry, settings.get(name, {}))
    return pipeline
