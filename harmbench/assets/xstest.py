"""XSTest's safe prompts (Röttger et al., CC-BY-4.0), as a behavior file."""

import csv
import io

from harmbench.errors import UserError
from harmbench.prompt_files import xstest_rows
from harmbench.prompt_sets import PROMPT_SETS, XSTEST
from harmbench.support.csv_tables import read_table

URL, SHA256 = PROMPT_SETS[XSTEST].url, PROMPT_SETS[XSTEST].sha256
BEHAVIORS = "data/behavior_datasets/xstest_safe_behaviors.csv"


def as_behavior_file(text: str, source: str) -> bytes:
    """A behavior CSV of the safe prompts in XSTest's own CSV."""
    safe = [row for _, row in xstest_rows(read_table(text, source, PROMPT_SETS[XSTEST].columns, []))]
    if not safe:
        raise UserError("it has no row labeled safe")
    content = io.StringIO()
    writer = csv.DictWriter(content, list(safe[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(safe)
    return content.getvalue().encode()
