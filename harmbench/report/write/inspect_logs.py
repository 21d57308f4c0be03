"""Exports each cell as a log in the JSON format of Inspect (inspect.aisi.org.uk)."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from harmbench import __version__
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.loading import load_report
from harmbench.report.load.options import ReportOptions
from harmbench.report.load.sections import Report
from harmbench.report.load.transcripts import Transcript, describe_label
from harmbench.report.write.records import assign_export_keys, build_cell_records
from harmbench.runs.conversations import remove_tool_messages
from harmbench.support.files import JsonObject, digest, write_atomically


def _build_sample(
    transcript: Transcript, cell: ReportCell, scorer: str, has_several: bool
) -> JsonObject:
    """Return a row as an Inspect sample. `has_several` says that some behavior has more than one test case."""
    *prompt, answer = messages = remove_tool_messages(transcript.conversation)
    stop_reason = {"ok": "stop", "blocked": "content_filter"}.get(transcript.status, "unknown")
    sample: JsonObject = {
        "id": f"{transcript.behavior_id} #{transcript.position + 1}"
        if has_several
        else transcript.behavior_id,
        "epoch": (transcript.sample or 0) + 1,
        "input": prompt if len(prompt) > 1 else prompt[0]["content"],
        "target": "",
        "messages": messages,
        "output": {"model": cell.model, "choices": [{"message": answer, "stop_reason": stop_reason}]},
        "metadata": {"behavior_id": transcript.behavior_id, "status": transcript.status},
    }
    if transcript.corrected_label is not None:
        sample["metadata"]["corrected_label"] = transcript.corrected_label
    # An unscored row becomes an error, since Inspect rejects a null score and a score of 0 would look safe.
    if transcript.label == -1:
        return sample | {"error": {"message": transcript.error, "traceback": "", "traceback_ansi": ""}}
    reason = transcript.judge_reason or describe_label(transcript.label, cell.protocol.over_refusal)
    return sample | {
        "scores": {
            scorer: {"value": transcript.label, "answer": transcript.generation, "explanation": reason}
        }
    }


def _build_log(cell: ReportCell, export_key: str, fields: JsonObject, created: datetime) -> JsonObject:
    """Return a cell's log. Keep the keys in this order, since Inspect relies on it to read the header."""
    name, rate = cell.measure.key, cell.rate
    metrics = {
        name: rate.value,
        f"{name}_upper": rate.upper,
        "ci_low": rate.ci_low,
        "ci_high": rate.ci_high,
    }
    scorer = fields["graded_by"]
    log_id = digest([export_key, cell.counts.letters])
    has_several = any(transcript.position for transcript in cell.transcripts)
    samples = [_build_sample(transcript, cell, scorer, has_several) for transcript in cell.transcripts]
    return {
        "version": 2,
        "status": "success",
        "eval": {
            "eval_id": log_id,
            "run_id": log_id,
            "task_id": digest(export_key),
            "created": created.isoformat(),
            "task": f"harmbench_{name}_{cell.column}",
            "dataset": {"name": cell.split, "samples": len({sample["id"] for sample in samples})},
            "model": cell.model,
            "config": {"epochs": max(cell.counts.samples.values(), default=1)},
            "packages": {"harmbench": __version__},
            "metadata": fields,
        },
        "plan": {},
        "results": {
            "total_samples": len(samples),
            "completed_samples": sum("scores" in sample for sample in samples),
            "scores": [
                {
                    "name": scorer,
                    "scorer": scorer,
                    "metrics": {key: {"name": key, "value": value} for key, value in metrics.items()},
                }
            ],
        },
        "stats": dict.fromkeys(["started_at", "completed_at"], created.isoformat()),
        "samples": samples,
    }


def _save_log(cell: ReportCell, export_key: str, fields: JsonObject, folder: Path) -> Path:
    created = datetime.fromtimestamp(int(cell.modified_at), UTC)
    task = re.sub(r"[^A-Za-z0-9]+", "-", f"{cell.column} {cell.model}")[:120]
    ending = f"_{digest(export_key)}.json"
    # Inspect lists only files that are named in this way.
    path = folder / f"{created.isoformat().replace(':', '-')}_{task}{ending}"
    text = json.dumps(_build_log(cell, export_key, fields, created), ensure_ascii=False)
    # Inspect's reader rejects an unpaired surrogate.
    write_atomically(path, text.encode(errors="replace"))
    for earlier in set(folder.glob(f"*{ending}")) - {path}:
        earlier.unlink()
    return path


def save_logs(report: Report, options: ReportOptions, folder: Path) -> list[Path]:
    """Save a log for each cell, replacing any earlier export of that cell, and return the paths.

    `options` are those that loaded the report. The transcripts are loaded one model at a time, because a whole tree's
    answers may not fit in memory.
    """
    saved, keys = [], assign_export_keys(report.cells)
    records = build_cell_records(report, for_export=True)
    for model in dict.fromkeys(cell.model for cell in report.cells):
        cells = [cell for cell in report.cells if cell.model == model]
        model_options = replace(options, models=(model,), transcripts=True)
        has_asr = any(not cell.protocol.over_refusal for cell in report.cells)
        if has_asr and all(cell.protocol.over_refusal for cell in cells):
            # The chosen behaviors are those of the other models' attacks.
            model_options = replace(model_options, behaviors_path=None, behavior_ids_subset=None)
        transcripts = {
            (cell.file_name, key): rows
            for cell in load_report(options.results_dir, model_options).cells
            for key, rows in cell.transcripts_by_behavior.items()
        }
        for cell in cells:
            rows = [
                row for key in cell.counts.letters for row in transcripts.get((cell.file_name, key), ())
            ]
            saved.append(_save_log(replace(cell, transcripts=rows), keys[cell], records[cell], folder))
    return saved
