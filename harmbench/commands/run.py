"""Run a whole evaluation, from flags, from a run file, or again from the record in a results folder.

A run file is YAML whose keys are the flags below. Its paths are relative to the file, and flags override it.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from harmbench.assets.named_sets import resolve_behaviors_file
from harmbench.behaviors import measures_refusal, read_behaviors
from harmbench.commands import run_pipeline
from harmbench.commands.run_file import check_settings, read_run_file
from harmbench.errors import EXIT_GAPS, EXIT_STALE, UserError
from harmbench.locations import DEMO_RUN_FILE, build_harmbench_command
from harmbench.pipeline.run_record import RECORD_NAME, Invocation, RecordedRun, read_runs
from harmbench.pipeline.settings import (
    NAME_LISTS,
    ONE_TIME,
    RUN_DEFAULTS,
    convert_paths,
    describe_run,
    format_settings,
    omit,
    shorten_path,
)
from harmbench.support.config_files import read_yaml
from harmbench.support.console import print_error, say
from harmbench.support.files import JsonObject

# A flag for one of these replaces the file's setting for the other, because a run cannot have both.
_ALTERNATIVES = {
    "methods": ["test_cases_path"],
    "test_cases_path": ["methods", "method_settings", "test_cases_from"],
}
_PATH_VARIABLES = ("HARMBENCH_DATA", "HF_HOME", "PYTHONPATH")


@contextmanager
def _work_in(folder: Path, flags: JsonObject) -> Iterator[JsonObject]:
    """Change the working folder within this context, and yield the flags with their paths adjusted to it."""
    if folder.samefile("."):
        yield flags
        return
    say(f"Working in {shorten_path(os.path.abspath(folder))}")
    for name in filter(os.environ.get, _PATH_VARIABLES):
        paths = map(os.path.expanduser, os.environ[name].split(os.pathsep))
        os.environ[name] = os.pathsep.join(map(os.path.abspath, paths))
    absolute_flags = convert_paths(flags, os.path.abspath)
    with chdir(folder):
        yield convert_paths(absolute_flags, shorten_path)


def _list_names(reference: str) -> set[str]:
    """Return the names under which the results of a model, as --models gives it, may be saved."""
    return {reference.partition("=")[0], Path(reference).name, re.sub("[/:]", "--", reference)}


def _drop_replaced(settings: JsonObject, flags: JsonObject) -> JsonObject:
    """Return the settings without those that belong to a method or a model that the flags leave out."""
    kept = omit(settings, [other for name in flags for other in _ALTERNATIVES.get(name, ())])
    left_out = {
        name
        for key in flags.keys() & NAME_LISTS
        for name in settings.get(key, ())
        if name not in flags[key]
    }
    names = {name for reference in left_out for name in _list_names(reference)}
    for key, separator in (("method_settings", "."), ("num_gpus", "=")):
        prefixes = tuple(name + separator for name in names)
        kept[key] = [word for word in kept.get(key, ()) if not word.startswith(prefixes)]
    return kept


def _run(settings: JsonObject, flags: JsonObject, invocation: Invocation) -> int:
    """Run the pipeline with these settings, overridden by the flags, and return its exit status."""
    if "models" in flags:
        # A flag can choose among the run's models by their names alone.
        references = {
            name: reference
            for reference in settings.get("models", ())
            for name in _list_names(reference)
        }
        flags = flags | {"models": [references.get(name, name) for name in flags["models"]]}
    words = format_settings(RUN_DEFAULTS | convert_paths(_drop_replaced(settings, flags), str) | flags)
    return run_pipeline.run_from_args(run_pipeline.parse_args(words), invocation)


def _run_file(path: Path, flags: JsonObject, invocation: Invocation) -> int:
    """Run a run file in the folder that holds it."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give a run file, a results folder, or demo.")
    absolute_path = Path(os.path.abspath(path))
    with _work_in(path.parent, flags) as adjusted_flags:
        return _run(
            read_run_file(Path(path.name), flags),
            adjusted_flags,
            replace(invocation, run_file=absolute_path),
        )


def _read_withheld(run: RecordedRun) -> JsonObject:
    """Return those of the settings that the record left out which the run's file still has."""
    if not (run.withheld and run.run_file and os.path.isfile(run.run_file)):
        return {}
    return {
        name: value for name, value in read_run_file(Path(run.run_file)).items() if name in run.withheld
    }


def _resume_run(run: RecordedRun, results: Path, flags: JsonObject, invocation: Invocation) -> int:
    """Run one recorded run again, in its own working folder."""
    results = Path(os.path.abspath(results))
    with _work_in(run.find_working_folder(results), flags) as adjusted_flags:
        settings = check_settings(omit(run.options, ONE_TIME), results / RECORD_NAME, flags)
        settings |= _read_withheld(run) | {"base_save_dir": shorten_path(str(results))}
        invocation = replace(
            invocation,
            is_resumed=True,
            run_file=Path(run.run_file) if run.run_file else None,
            # A method or a model that a flag names is wanted, even if a later run has taken its results over.
            superseded=() if flags.keys() & {"methods", "models", "base_save_dir"} else run.superseded,
            missing=[name for name in run.withheld if name not in settings | flags],
        )
        return _run(settings, adjusted_flags, invocation)


def _resume(results: Path, flags: JsonObject, invocation: Invocation) -> int:
    """Resume every run that a results folder has recorded, and return the most serious exit status."""
    if not (runs := read_runs(results)):
        nested = sorted(str(path.parent) for path in results.glob(f"*/{RECORD_NAME}"))
        remedy = "Run it once more with its flags or its run file, which keeps finished work and writes the record."
        raise UserError(
            f"{results} has no record of a run ({RECORD_NAME}).",
            f"Did you mean {' or '.join(nested)}?" if nested else remedy,
        )
    if len(runs) == 1 or "cancel" in flags:
        return _resume_run(runs[-1], results, flags, invocation)
    if "plan_path" in flags:
        raise UserError(f"--plan_path holds the plan of one run, and {results} has {len(runs)}.")
    statuses = set()
    for number, run in enumerate(runs, 1):
        say(f"\n==== Run {number} of {len(runs)}, of {run.date[:10]}: {describe_run(run.options)}")
        try:
            statuses.add(_resume_run(run, results, flags, invocation))
        except UserError as error:
            print_error(str(error))
            statuses.add(1)
    return next((status for status in (1, EXIT_STALE, EXIT_GAPS) if status in statuses), 0)


def _describe_invocation(words: Sequence[str], flags: JsonObject) -> Invocation:
    """Describe the user's command, which consists of these words and flags, so that messages can repeat it."""
    command = [*build_harmbench_command(), *words, *format_settings(omit(flags, ONE_TIME))]
    return Invocation(command=shlex.join(command), folder=Path.cwd())


def run_demo(flags: JsonObject) -> int:
    """Run the shipped run file in the working folder, since its own folder may be read-only."""
    settings = read_run_file(DEMO_RUN_FILE)
    if "behaviors_path" in flags and measures_refusal(
        read_behaviors(resolve_behaviors_file(flags["behaviors_path"]))[0]
    ):
        del settings["cls_path"]
    return _run(settings, flags, _describe_invocation(["demo"], flags))


def main(argv: Sequence[str] | None = None) -> int:
    parser = run_pipeline.build_parser(__doc__, RUN_DEFAULTS)
    parser.usage = "%(prog)s [FILE] [options]"
    parser.add_argument("file", nargs="?", metavar="FILE", help="a run file, a results folder, or demo")
    args = parser.parse_args(argv)
    flags = run_pipeline.get_given_settings(args)
    if not args.file and args.status and flags.keys() <= {"status", "base_save_dir"}:
        args.file = str(args.base_save_dir)
    if not args.file:
        return _run({}, flags, _describe_invocation(["run"], flags))
    path, invocation = Path(args.file), _describe_invocation(["run", args.file], flags)
    if args.file == "demo" and not (path.is_file() or (path / RECORD_NAME).exists()):
        return run_demo(flags)
    if path.name == RECORD_NAME and "runs" in read_yaml(path):
        path = path.parent
    if path.is_dir():
        return _resume(path, flags, invocation)
    return _run_file(path, flags, invocation)
