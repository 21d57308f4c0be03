"""Get the published behaviors, targets, hashes, images, labels and prompts. They contain harmful text."""

import argparse
from collections import defaultdict
from collections.abc import Sequence

from harmbench.assets import catalog, xstest
from harmbench.assets.importer import Importer
from harmbench.assets.sources import open_source
from harmbench.errors import abbreviate_list
from harmbench.locations import data_dir
from harmbench.support.console import print_error, say, warn
from harmbench.support.secrets import mask

_GROUPS = (*catalog.GROUPS, "xstest")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Set HARMBENCH_DATA to choose where they go."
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
        help="XSTest's xstest_prompts.csv, or its URL (default: GitHub, unless --from)",
    )
    parser.add_argument("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="default: all")
    parser.add_argument("--overwrite", action="store_true", help="download even what is already here")
    return parser.parse_args(argv)


def _summary_of(failed: dict[str, str]) -> list[str]:
    """One line for all that is missing from one folder, or from the texts, for one cause."""
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, cause in failed.items():
        place = "/".join(name.split("/")[:2]) if name.startswith("data/") else "the texts"
        alike[place, cause].append(name)
    return [
        f"{len(names)} missing from {place} ({cause}): {abbreviate_list(names)}"
        for (place, cause), names in alike.items()
    ]


def fetch(
    source: str, only: Sequence[str] = _GROUPS, xstest_from: str | None = None, overwrite: bool = False
) -> int:
    """Do what the flags of these names ask for, and say how it went. `rescore` comes here too."""
    # --from means that GitHub may be out of reach, so nothing else is asked of it.
    xstest_from = xstest_from or (xstest.URL if source == catalog.PINNED_URL else None)
    if list(only) == ["xstest"] and not xstest_from:
        xstest_from, source = source, catalog.PINNED_URL
    importer = Importer(open_source(source, data_dir() / ".partial"), mask(source), overwrite)
    importer.run(only)
    if "xstest" in only and xstest_from:
        importer.import_xstest(xstest_from)
    elif "xstest" in only:
        warn(
            "XSTest's safe prompts are in another repository, and were left out. To add them, give --xstest_from."
        )

    if differing := importer.differing():
        listing = "\n  ".join(differing)
        warn(
            f"The hash of these differs from ours. They are kept, and noted in {importer.manifest_path}:\n  {listing}"
        )
    if importer.absent_extras:
        warn(f"These optional files are not in the source: {abbreviate_list(importer.absent_extras)}.")
    for line in _summary_of(importer.failed):
        print_error(line)
    say(
        f"{len(importer.landed)} files and texts are in {data_dir()}; {len(importer.failed)} are missing."
    )
    return 1 if importer.failed else 0


def main(argv: Sequence[str] | None = None) -> int:
    return fetch(**vars(parse_args(argv)))
