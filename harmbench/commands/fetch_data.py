"""Get the published behaviours, targets, hashes, images, labels and prompts. They contain harmful text."""

import argparse
from collections.abc import Sequence

from harmbench.assets import catalog
from harmbench.assets.importer import Importer
from harmbench.assets.sources import open_source
from harmbench.console import complain, say, warn
from harmbench.locations import data_dir
from harmbench.secrets import mask


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Set HARMBENCH_DATA to choose where they go.")
    parser.add_argument(
        "--from",
        dest="source",
        metavar="PATH",
        default=catalog.PINNED_URL,
        help="a checkout, zip or tar of the original repository, or the URL of a mirror of its files "
        f"(default: GitHub, commit {catalog.COMMIT[:7]})",
    )
    parser.add_argument("--only", nargs="+", choices=catalog.GROUPS, default=catalog.GROUPS, help="default: all")
    parser.add_argument("--overwrite", action="store_true", help="download even what is already here")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_args(argv)
    importer = Importer(open_source(args.source, data_dir() / ".partial"), mask(args.source), args.overwrite)
    importer.run(args.only)

    if differing := importer.differing():
        listing = "\n  ".join(differing)
        warn(f"The hash of these differs from ours. They are kept, and noted in {importer.manifest_path}:\n  {listing}")
    for path in importer.absent_extras:
        warn(f"The optional file {path} is not in the source.")
    for name, cause in importer.failed.items():
        complain(f"{name} is missing: {cause}")
    say(f"{len(importer.landed)} files and texts are in {data_dir()}; {len(importer.failed)} are missing.")
    return 1 if importer.failed else 0
