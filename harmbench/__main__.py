"""Runs the `harmbench` command as `python -m harmbench`."""

from harmbench.commands.main import main

main()
