"""Formats a report or a comparison for people and for programs.

- `tables.py` lays a report out as `Table`s, and `text.py` formats those for a terminal or as Markdown.
- `records.py` builds the records of the JSON report and the rows that `text.py` formats as CSV.
- `latex.py` builds tables in the paper's layout, and `methods_paragraph.py` describes how the rates were measured.
- `figures.py` draws the charts with matplotlib, in the layout of `chart.py`.
- `web_page.py` renders the templates in `page/` as one HTML file, with the transcripts from `page_rows.py`.
- `inspect_logs.py` and `every_eval_ever.py` export each cell in the format of another tool.

Names and answers come from users and models, so every format escapes them.
"""
