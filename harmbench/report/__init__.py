"""Turns results files into rates with confidence intervals, and presents them as tables, records and a web page.

The input is a folder or an archive of results files, written by this project or by the original HarmBench.

1. `load/` reads them into a `Report`. Each file becomes a cell with a `Score`, and the cells that were measured in the
   same way form a section. Stale cells are set aside, so that no rate is computed from them.
2. `topics/` computes everything that the report shows besides the rates, such as audits, attack costs and the paper's
   numbers. Each topic has its own module.
3. `compare/` pairs the cells of two models or two runs. Its gate decides whether the rates are within their limits.
4. `write/` formats a report or a comparison as text, Markdown, LaTeX, JSON, CSV, figures or a web page, or exports it
   to another tool.

Nothing here prints results or chooses an exit status. The modules in `harmbench.commands` do that.
"""
