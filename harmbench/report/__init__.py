"""Turns results files into rates with intervals, and those into tables, records and a page.

`load/` reads a tree or an archive into a `Report`: sections of cells, each with the `Score` of one results file.
`topics/` works out what the report says besides those rates, with one module for each topic.
`compare/` pairs the cells of two models or two runs, and holds the gate.
`write/` puts all of this into each output format.
"""
