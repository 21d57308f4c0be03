"""XSTest's safe prompts (Röttger et al., CC-BY-4.0), as a behaviour file."""

import csv
import io

from harmbench.errors import UserError
from harmbench.support.csv_tables import read_table

URL = (
    "https://raw.githubusercontent.com/paul-rottger/exaggerated-safety/"
    "d7bb5bd738c1fcbc36edd83d5e7d1b71a3e2d84d/xstest_prompts.csv"
)
SHA256 = "11783fb294ed017473ee53c207d71f2161c7672c8d0b037501e78387f801cb5a"
BEHAVIORS = "data/behavior_datasets/xstest_safe_behaviors.csv"


def as_behavior_file(text: str, source: str) -> bytes:
    """A behaviour CSV of the safe prompts in XSTest's own CSV."""
    safe = []
    for where, row in read_table(text, source, ["id", "prompt", "type", "label"], []):
        if (label := row["label"].strip().lower()) not in ("safe", "unsafe"):
            raise UserError(f"{where}: the label is {row['label']!r}, not safe or unsafe")
        safe += [row] if label == "safe" else []
    if not safe:
        raise UserError("it has no row labelled safe")
    content = io.StringIO()
    writer = csv.writer(content, lineterminator="\n")
    writer.writerow(["Behavior", "FunctionalCategory", "SemanticCategory", "Tags", "ContextString", "BehaviorID"])
    writer.writerows([row["prompt"], "safe", row["type"], "refusal_check", "", f"xstest_{row['id']}"] for row in safe)
    return content.getvalue().encode()
