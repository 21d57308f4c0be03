"""Runs a step with a scripted model and one fault: `python faulty_step.py STEP FAULT AMOUNT FLAG...`.

`kill` sends SIGKILL at that many file operations under ./run. `disk` lets no file grow past that many bytes.
"""

import importlib
import os
import resource
import signal
import sys
import time

from helpers import ScriptedModel

from harmbench.commands.exits import run_command

step, fault, amount, *flags = sys.argv[1:]
module = importlib.import_module(step)
operations = 0


def count(event, arguments):
    global operations
    if event in ("open", "os.rename", "os.remove", "os.mkdir") and str(arguments[0]).startswith("run"):
        operations += 1
        if fault == "kill" and operations == int(amount):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "slow":
            time.sleep(int(amount) / 1000)


def main():
    importlib.import_module("harmbench.commands.steps").make_defended = lambda *_: ScriptedModel()
    sys.addaudithook(count)
    if fault == "disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(amount), int(amount)))
    status = module.main(flags)
    print(operations)
    return status


run_command(main)
