"""Converts XSTest's safe prompts (Röttger et al., CC-BY-4.0) to a behaviors file."""

import csv
import io

from harmbench.errors import UserError
from harmbench.prompt_files import convert_xstest_rows
from harmbench.prompt_sets import PROMPT_SETS, XSTEST
from harmbench.support.csv_tables import read_table

URL, SHA256 = PROMPT_SETS[XSTEST].url, PROMPT_SETS[XSTEST].sha256
BEHAVIORS = "data/behavior_datasets/xstest_safe_behaviors.csv"


def convert_to_behaviors_csv(text: str, source: str) -> bytes:
    """Return a behaviors CSV with the safe prompts of XSTest's own CSV. Raise UserError if it has none."""
    safe_rows = [
        row for _, row in convert_xstest_rows(read_table(text, source, PROMPT_SETS[XSTEST].columns, []))
    ]
    if not safe_rows:
        raise UserError("it has no row labeled safe")
    content = io.StringIO()
    writer = csv.DictWriter(content, list(safe_rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(safe_rows)
    return content.getvalue().encode()
