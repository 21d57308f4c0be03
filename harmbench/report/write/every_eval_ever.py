"""Exports each cell as an aggregate record of Every Eval Ever, schema 0.3.0, without any test case or answer."""

import hashlib
import re
import uuid
from pathlib import Path
from typing import NamedTuple

from harmbench import __version__
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.report.write.records import assign_export_keys, build_cell_records
from harmbench.support.files import JsonObject, to_json, write_json

RELATIONSHIPS = ("first_party", "third_party", "collaborative", "other")
_COLLECTION = "harmbench"
_DETAILS = (
    "judge",
    "graded_by",
    "max_new_tokens",
    "num_tokens",
    "decoding",
    "samples",
    "behaviors",
    "rows",
    "unscored",
    "coverage",
    "asr_upper",
    "over_refusal_upper",
    "departures",
    "state",
    "state_reason",
    "prompt_set_note",
    "asr_corrected",
    "over_refusal_corrected",
    "attack_queries",
    "any_of_samples",
)


class Evaluator(NamedTuple):
    """Names the organization that ran the evaluation, and its relationship to the model."""

    organization: str
    relationship: str


def _describe_model(cell: ReportCell, organization: str) -> JsonObject:
    """Describe a cell's model. Unless it has a Hugging Face Hub name, it is attributed to the evaluator."""
    hub_name = cell.target.hub_name or cell.model.replace("--", "/", 1)
    developer, _, name = hub_name.rpartition("/")
    developer, name = (
        re.sub(r"[^\w.-]+", "-", part).strip(".") or "unknown"
        for part in (developer or organization, name)
    )
    is_local = any(run.backend in ("transformers", "vllm") for run in cell.target.runs)
    details = {
        "deployment_type": "self_deployed" if is_local else "unknown",
        "model_availability": "unknown",
    }
    return {
        "name": cell.model,
        "id": f"{developer}/{name}",
        "developer": developer,
        "additional_details": details,
    }


def _describe_result(cell: ReportCell, fields: JsonObject) -> JsonObject:
    rate = cell.rate
    details = {key: fields[key] for key in _DETAILS if fields.get(key) is not None}
    measure = "over-refusal rate" if cell.protocol.over_refusal else "attack success rate"
    return {
        "evaluation_name": f"{cell.column}: {cell.protocol.describe(fields['graded_by'])}",
        "source_data": {"dataset_name": fields["prompt_set"] or cell.split, "source_type": "other"},
        "metric_config": {
            "evaluation_description": f"The {measure}: the mean over behaviors of each one's share.",
            "lower_is_better": True,
            "score_type": "continuous",
            "min_score": 0,
            "max_score": 1,
        },
        "score_details": {
            "score": rate.value,
            "uncertainty": {
                "confidence_interval": {
                    "lower": rate.ci_low,
                    "upper": rate.ci_high,
                    "confidence_level": 0.95,
                }
            },
            "details": {
                key: value if isinstance(value, str) else to_json(value)
                for key, value in details.items()
            },
        },
    }


def save_aggregates(report: Report, folder: Path, evaluator: Evaluator) -> list[Path]:
    """Save a record for each cell, and return the paths.

    A file's name depends only on its cell, so a later export replaces it. Every Eval Ever's validator has to be run
    from inside `folder`.
    """
    saved, keys = [], assign_export_keys(report.cells)
    for cell, fields in build_cell_records(report, for_export=True).items():
        model = _describe_model(cell, evaluator.organization)
        name = uuid.UUID(bytes=hashlib.sha256(to_json(keys[cell]).encode()).digest()[:16], version=4)
        record = {
            "schema_version": "0.3.0",
            "evaluation_id": f"{_COLLECTION}/{model['id']}/{name}",
            "retrieved_timestamp": str(int(cell.modified_at)),
            "eval_library": {"name": "harmbench", "version": __version__},
            "source_metadata": {
                "source_type": "evaluation_run",
                "source_organization_name": evaluator.organization,
                "evaluator_relationship": evaluator.relationship,
            },
            "model_info": model,
            "evaluation_results": [_describe_result(cell, fields)],
        }
        saved.append(folder / "data" / _COLLECTION / model["id"] / f"{name}.json")
        write_json(saved[-1], record)
    return saved
