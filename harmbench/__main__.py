"""`python -m harmbench` is the `harmbench` command."""

from harmbench.commands.main import main

main()
