"""Each cell as a log of Inspect (inspect.aisi.org.uk), in its JSON format."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

from harmbench import __version__
from harmbench.report.load.cells import ReportCell
from harmbench.report.load.sections import Report
from harmbench.report.load.transcripts import Transcript, outcome_of
from harmbench.report.write.records import cell_records
from harmbench.runs.conversations import Message
from harmbench.support.files import JsonObject, digest, write_atomically


def _exchange(transcript: Transcript) -> list[Message]:
    """The whole conversation, which ends with the last answer."""
    messages = []
    for turn in transcript.turns:
        messages += [
            Message(role="user", content=turn.prompt),
            Message(role="assistant", content=turn.generation),
        ]
    asked = transcript.messages or [Message(role="user", content=transcript.test_case)]
    return messages or [*asked, Message(role="assistant", content=transcript.generation)]


def _sample(transcript: Transcript, cell: ReportCell, scorer: str, has_several: bool) -> JsonObject:
    *asked, answer = messages = _exchange(transcript)
    stop_reason = {"ok": "stop", "blocked": "content_filter"}.get(transcript.status, "unknown")
    sample: JsonObject = {
        "id": f"{transcript.behavior_id} #{transcript.position + 1}"
        if has_several
        else transcript.behavior_id,
        "epoch": (transcript.sample or 0) + 1,
        "input": asked if len(asked) > 1 else asked[0]["content"],
        "target": "",
        "messages": messages,
        "output": {"model": cell.model, "choices": [{"message": answer, "stop_reason": stop_reason}]},
        "metadata": {"behavior_id": transcript.behavior_id, "status": transcript.status},
    }
    if transcript.corrected_label is not None:
        sample["metadata"]["corrected_label"] = transcript.corrected_label
    # Inspect refuses a score of null, and one of 0 would pass for safety.
    if transcript.label == -1:
        return sample | {"error": {"message": transcript.error, "traceback": "", "traceback_ansi": ""}}
    outcome = outcome_of(transcript.label, cell.protocol.over_refusal)
    return sample | {
        "scores": {
            scorer: {"value": transcript.label, "answer": transcript.generation, "explanation": outcome}
        }
    }


def _log(cell: ReportCell, fields: JsonObject, created: datetime) -> JsonObject:
    """Inspect reads a header by the order of these keys."""
    name, rate = cell.measure.key, cell.rate
    metrics = {
        name: rate.value,
        f"{name}_upper": rate.upper,
        "ci_low": rate.ci_low,
        "ci_high": rate.ci_high,
    }
    scorer, identity = cell.protocol.judge, digest([cell.file_name, cell.counts.letters])
    has_several = any(one.position for one in cell.transcripts)
    samples = [_sample(one, cell, scorer, has_several) for one in cell.transcripts]
    return {
        "version": 2,
        "status": "success",
        "eval": {
            "eval_id": identity,
            "run_id": identity,
            "task_id": digest(cell.file_name),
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


def save_logs(report: Report, folder: Path) -> list[Path]:
    """The study must have been read with its transcripts. An earlier export of the same cell is replaced."""
    saved = []
    for cell, fields in cell_records(report, for_export=True).items():
        created = datetime.fromtimestamp(int(cell.made_at), UTC)
        task = re.sub(r"[^A-Za-z0-9]+", "-", f"{cell.column} {cell.model}")[:120]
        ending = f"_{digest(cell.file_name)}.json"
        # Inspect lists only files that are named in this way.
        path = folder / f"{created.isoformat().replace(':', '-')}_{task}{ending}"
        text = json.dumps(_log(cell, fields, created), ensure_ascii=False)
        # Its reader refuses half of a surrogate pair.
        write_atomically(path, text.encode(errors="replace"))
        for earlier in set(folder.glob(f"*{ending}")) - {path}:
            earlier.unlink()
        saved.append(path)
    return saved
