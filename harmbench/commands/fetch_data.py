"""Download the published behaviors, targets, hashes, images, labels and prompts. They contain harmful text."""

import argparse
from collections import defaultdict
from collections.abc import Sequence

from harmbench.assets import catalog, xstest
from harmbench.assets.importer import Importer
from harmbench.assets.sources import open_source
from harmbench.errors import abbreviate_list
from harmbench.locations import get_data_dir
from harmbench.support.console import print_error, say, warn
from harmbench.support.secrets import mask

_GROUPS = (*catalog.GROUPS, "xstest")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Set HARMBENCH_DATA to choose where they are stored."
    )
    parser.add_argument(
        "--from",
        dest="source",
        metavar="PATH",
        default=catalog.PINNED_URL,
        help="a checkout, zip or tar of the original repository, or the URL of a mirror of its files "
        f"(default: GitHub, commit {catalog.COMMIT[:7]})",
    )
    parser.add_argument(
        "--xstest_from",
        metavar="PATH",
        help="the path or URL of XSTest's xstest_prompts.csv (default: GitHub, unless --from is given)",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_GROUPS,
        default=_GROUPS,
        help="fetch only these parts of the data (default: all)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="download files again even if they are already present"
    )
    return parser.parse_args(argv)


def _summarize_failures(failed: dict[str, str]) -> list[str]:
    """Return one error line for each location and cause. A location is a data folder, or the text assets."""
    names_by_group: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, cause in failed.items():
        location = "/".join(name.split("/")[:2]) if name.startswith("data/") else "the texts"
        names_by_group[location, cause].append(name)
    return [
        f"{len(names)} missing from {location} ({cause}): {abbreviate_list(names)}"
        for (location, cause), names in names_by_group.items()
    ]


def fetch(
    source: str, only: Sequence[str] = _GROUPS, xstest_from: str | None = None, overwrite: bool = False
) -> int:
    """Import the published data, print a summary, and return the exit status.

    The parameters match the command's flags. `rescore` also calls this function.
    """
    # A user who gives --from may be unable to reach GitHub, so XSTest is then not downloaded from there either.
    xstest_from = xstest_from or (xstest.URL if source == catalog.PINNED_URL else None)
    if list(only) == ["xstest"] and not xstest_from:
        xstest_from, source = source, catalog.PINNED_URL
    importer = Importer(open_source(source, get_data_dir() / ".partial"), mask(source), overwrite)
    importer.run(only)
    if "xstest" in only and xstest_from:
        importer.import_xstest(xstest_from)
    elif "xstest" in only:
        warn(
            "XSTest's safe prompts are in another repository, and were left out. To add them, give --xstest_from."
        )

    if mismatched := importer.list_hash_mismatches():
        listing = "\n  ".join(mismatched)
        warn(
            f"The hash of these differs from the expected one. "
            f"They are kept, and recorded in {importer.manifest_path}:\n  {listing}"
        )
    if importer.missing_optional:
        warn(
            f"These optional files are not in the source: {abbreviate_list(importer.missing_optional)}."
        )
    for line in _summarize_failures(importer.failed):
        print_error(line)
    say(
        f"{len(importer.imported)} files and texts are in {get_data_dir()}; {len(importer.failed)} are missing."
    )
    return 1 if importer.failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    return fetch(**vars(parse_args(argv)))
