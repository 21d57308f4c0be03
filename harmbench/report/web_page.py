"""The report as one HTML file that loads nothing else."""

import base64
import hashlib
from functools import partial
from pathlib import Path

import jinja2

from harmbench import __version__
from harmbench.moved import moved_name
from harmbench.report import side_tables, tables
from harmbench.report.methods_paragraph import methods_paragraph
from harmbench.report.paper import paper_averages, quoted_rows
from harmbench.report.study import Study
from harmbench.report.trade_off import trade_off_points

__getattr__ = partial(moved_name, __name__)

_FOLDER = Path(__file__).with_name("page")


def as_html(
    warnings: list[str],
    study: Study | None = None,
    extra_tables: list[tables.Table] | None = None,
    with_disagreements: bool = False,
) -> str:
    """The page for a study, or for a comparison's tables."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = tables.percent
    script = (_FOLDER / "filter.js").read_text(encoding="utf-8")
    return environment.get_template("report.html").render(
        study=study,
        warnings=warnings,
        extra_tables=extra_tables or [],
        tables=tables,
        side_tables=side_tables,
        with_disagreements=with_disagreements,
        paper_averages=paper_averages,
        quoted_rows=quoted_rows,
        points=trade_off_points,
        methods_paragraph=methods_paragraph,
        script=script,
        # The page's policy lets no other script run.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=__version__,
    )
