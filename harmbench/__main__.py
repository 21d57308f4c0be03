"""Runs the `harmbench` command as `python -m harmbench`."""

import os
import sys

from harmbench.commands.main import main
from harmbench.locations import CHECKOUT

# Python puts the current folder first on the path, where its files would hide the modules of a run in another folder.
if not sys.flags.safe_path and sys.path[0] == os.getcwd() != str(CHECKOUT):
    del sys.path[0]
main()
