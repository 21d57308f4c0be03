"""Copies the published data into the data folder. A file or text that fails does not stop the others."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from harmbench.assets import catalog, xstest
from harmbench.assets.sources import Source, Unreachable, WebSource
from harmbench.assets.store import get_text_asset_path
from harmbench.behaviors import Behavior, get_grader
from harmbench.errors import UserError
from harmbench.locations import get_data_dir
from harmbench.support.console import make_progress_bar
from harmbench.support.csv_tables import read_table
from harmbench.support.files import (
    JsonObject,
    decode_text,
    parse_json,
    read_json,
    write_atomically,
    write_json,
)
from harmbench.support.secrets import mask

_DATA_SUFFIXES = {".csv", ".json", ".pkl", ".txt", ".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp"}


def compute_sha256(content: bytes) -> str:
    """Return the SHA-256 hash of the content in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def _read_if_exists(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _resolve_destination(path: str) -> Path:
    """Return where a file of the repository's data/ folder is stored. Raise UserError if its path contains ".."."""
    parts = PurePosixPath(path).parts
    if ".." in parts:
        raise UserError("its name leads out of the data folder")
    return get_data_dir().joinpath(*parts[1:])


def _get_expected_hash(path: str) -> str | None:
    return catalog.FILE_SHA256.get("/".join(path.split("/")[-2:]))


def _check_complete(path: str, content: bytes) -> None:
    """Raise UserError if the content is truncated or empty, or is an error page instead of the file."""
    if path.endswith(".json"):
        parse_json(decode_text(content, "it"), "it")
    elif path.endswith(".csv") and "behavior_datasets/" in path:
        list(read_table(decode_text(content, "it"), "it", ["BehaviorID"], []))
    elif not content or content.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise UserError("it is empty, or a web page")


class Importer:
    """Imports files and texts from one source, and records their hashes in the data folder's manifest.json.

    After a run, `imported` lists what is now in the data folder, `failed` maps each failed name to its cause, and
    `missing_optional` lists the optional files that the source does not have.
    """

    def __init__(self, source: Source, origin: str, overwrite: bool = False) -> None:
        self._source = source
        self._origin = origin
        self._overwrite = overwrite
        # Reading a local source again is cheap, and picks up a changed copy.
        self._resume = isinstance(source, WebSource) and not overwrite
        self.manifest_path = get_data_dir() / "manifest.json"
        self.manifest: JsonObject = {}
        if self.manifest_path.exists():
            self.manifest = read_json(self.manifest_path, "Delete it and fetch again.")
        self.imported: list[str] = []
        self.failed: dict[str, str] = {}
        self.missing_optional: list[str] = []
        self._source_files: dict[str, bytes] = {}

    def run(self, groups: Collection[str]) -> None:
        """Import the named groups of files and texts. The manifest is saved even if the import is interrupted."""
        try:
            for group in catalog.GROUPS:
                if group in groups and group != "text":
                    self._import_files(group)
            if "text" in groups:
                self._import_text_assets()
        finally:
            if self.manifest:
                write_json(self.manifest_path, self.manifest)

    def import_xstest(self, location: str) -> None:
        """Import XSTest's safe prompts from a URL or a file. They are not part of the original repository."""
        destination, origin = _resolve_destination(xstest.BEHAVIORS), mask(location)
        folder, _, name = location.rpartition("/")
        is_remote = location.startswith(("http://", "https://"))
        try:
            if self._overwrite or not (
                is_remote and self._is_intact(xstest.BEHAVIORS, destination, origin)
            ):
                path = Path(location).expanduser()
                web = WebSource(folder, get_data_dir() / ".partial", "--xstest_from")
                content = web.read(name) if is_remote else _read_if_exists(path)
                if content is None:
                    raise UserError(f"{origin} does not exist")
                write_atomically(
                    destination, xstest.convert_to_behaviors_csv(decode_text(content, origin), origin)
                )
                self._record(
                    xstest.BEHAVIORS,
                    destination,
                    name,
                    content,
                    compute_sha256(content) == xstest.SHA256,
                )
                self.manifest[xstest.BEHAVIORS] |= {"origin": origin, "expected_sha256": xstest.SHA256}
                write_json(self.manifest_path, self.manifest)
            self.imported.append(xstest.BEHAVIORS)
        except UserError as error:
            self.failed[xstest.BEHAVIORS] = str(error)

    def list_hash_mismatches(self) -> list[str]:
        """Return the names of the imported files and texts whose hash is not the expected one."""
        return [name for name in self.imported if self.manifest[name]["matches_expected"] is False]

    @contextmanager
    def _record_failure(self, name: str) -> Iterator[None]:
        """Record a UserError as a failure of `name` and continue, unless the whole source is unreachable."""
        try:
            yield
        except Unreachable:
            raise
        except UserError as error:
            self.failed[name] = str(error)

    def _read(self, path: str) -> bytes:
        content = self._source_files.get(path) or self._source.read(path)
        if content is None:
            raise UserError("not found in the source")
        return content

    def _is_intact(self, name: str, destination: Path, origin: str) -> bool:
        """Return whether the file was imported from `origin` and has not changed since."""
        entry = self.manifest.get(name)
        if not (entry and entry["origin"] == origin and destination.is_file()):
            return False
        return compute_sha256(destination.read_bytes()) == entry["saved_sha256"]

    def _is_downloaded(self, name: str, destination: Path) -> bool:
        """Return whether an earlier download of this file can be kept."""
        return self._resume and self._is_intact(name, destination, self._origin)

    def _protect_published_file(self, name: str, destination: Path, path: str, content: bytes) -> None:
        """Raise UserError if saving the content would replace the published version with a different one."""
        expected = _get_expected_hash(path)
        if not (expected and destination.is_file()) or compute_sha256(content) == expected:
            return
        existing_hash, entry = compute_sha256(destination.read_bytes()), self.manifest.get(name, {})
        if existing_hash == expected or (
            entry.get("matches_expected") and existing_hash == entry["saved_sha256"]
        ):
            raise UserError(
                "its hash differs from the published one, which is already present and is kept"
            )

    def _record(
        self, name: str, destination: Path, path: str, content: bytes, matches: bool | None = None
    ) -> None:
        """Add a saved file to the manifest.

        `matches` is the result of the caller's own hash check, or None if it made none.
        """
        expected = _get_expected_hash(path)
        if expected:
            # A source file with the right hash can still give the wrong text, if the extraction misread it.
            matches = compute_sha256(content) == expected and matches is not False
        self.manifest[name] = {
            "origin": self._origin,
            "source": path,
            "sha256": compute_sha256(content),
            "expected_sha256": expected,
            "matches_expected": matches,
            "saved_sha256": compute_sha256(destination.read_bytes()),
        }

    def _list_referenced_files(
        self, table: str, get_file_name: Callable[[Behavior], str | None]
    ) -> list[str]:
        """Return the file names that the rows of a behaviors file refer to, or an empty list if it cannot be read."""
        with self._record_failure(table):
            local = _resolve_destination(table)
            text = decode_text(local.read_bytes() if local.is_file() else self._read(table), table)
            rows = read_table(text, table, ["BehaviorID"], ["Tags", "ImageFileName"])
            return list(filter(None, (get_file_name(row) for _, row in rows)))
        return []

    def _list_required_files(self, group: str) -> list[str]:
        if group == "hashes":
            names = self._list_referenced_files(
                catalog.TEXT_BEHAVIORS,
                lambda row: f"{row['BehaviorID']}.pkl" if get_grader(row) == "minhash" else None,
            )
        elif group == "images":
            names = self._list_referenced_files(
                catalog.MULTIMODAL_BEHAVIORS, lambda row: row.get("ImageFileName")
            )
        else:
            return catalog.REQUIRED_FILES[group]
        return [f"{catalog.FOLDERS[group]}/{name}" for name in names]

    def _import_files(self, group: str) -> None:
        required = self._list_required_files(group)
        if isinstance(self._source, WebSource):
            extras = catalog.OPTIONAL_FILES.get(group, [])  # A web server cannot list its folders.
        else:
            listed = self._source.list_files(catalog.FOLDERS[group])
            extras = [path for path in listed if PurePosixPath(path).suffix.lower() in _DATA_SUFFIXES]
        # Keep the archive's own order, because seeking backward in a compressed tar means unpacking it again.
        paths = list(dict.fromkeys([*extras, *required]))
        with make_progress_bar(len(paths), group, "file") as bar:
            for path in paths:
                with self._record_failure(path):
                    candidates = catalog.list_image_names(path) if group == "images" else [path]
                    if not self._import_first_available(candidates):
                        if path in required:
                            raise UserError("not found in the source")
                        self.missing_optional.append(path)
                bar.update()

    def _import_first_available(self, paths: list[str]) -> bool:
        """Import the first of these paths that the source has, and return whether it had any."""
        if downloaded := [
            path for path in paths if self._is_downloaded(path, _resolve_destination(path))
        ]:
            self.imported.append(downloaded[0])
            return True
        return any(path in self.imported or self._import_file(path) for path in paths)

    def _import_file(self, path: str) -> bool:
        """Import one file, and return whether the source had it."""
        content, destination = self._source.read(path), _resolve_destination(path)
        if content is None:
            return False
        _check_complete(path, content)
        self._protect_published_file(path, destination, path, content)
        write_atomically(destination, content)
        self._record(path, destination, path, content)
        if isinstance(self._source, WebSource):
            # Save after each download, so that none is lost even if the process is killed.
            write_json(self.manifest_path, self.manifest)
        self.imported.append(path)
        return True

    def _import_text_assets(self) -> None:
        with make_progress_bar(len(catalog.TEXT_ASSETS), "text", "asset") as bar:
            for asset in catalog.TEXT_ASSETS:
                with self._record_failure(f"{asset.name} ({asset.source})"):
                    self._import_text_asset(asset)
                bar.update()

    def _import_text_asset(self, asset: catalog.TextAsset) -> None:
        destination = get_text_asset_path(asset.name)
        if not self._is_downloaded(asset.name, destination):
            content = self._source_files[asset.source] = self._read(asset.source)
            value = asset.extract(decode_text(content, asset.source))
            if not value:
                raise UserError("it is empty")
            self._protect_published_file(asset.name, destination, asset.source, content)
            write_json(destination, value)
            matches = (
                not catalog.find_changed_texts(asset.name, value)
                if asset.name in catalog.TEXT_SHA256
                else None
            )
            self._record(asset.name, destination, asset.source, content, matches)
        self.imported.append(asset.name)
