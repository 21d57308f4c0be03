"""Copies the published data into the data folder. Each file and asset succeeds or fails alone."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from harmbench.assets import catalog, xstest
from harmbench.assets.sources import Source, Unreachable, WebSource
from harmbench.assets.store import text_asset_path
from harmbench.behaviors import Behavior, grader_of
from harmbench.errors import UserError
from harmbench.locations import data_dir
from harmbench.support.console import progress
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


def sha256(content: bytes) -> str:
    """The hash as hexadecimal text."""
    return hashlib.sha256(content).hexdigest()


def _read_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _destination(path: str) -> Path:
    parts = PurePosixPath(path).parts
    if ".." in parts:
        raise UserError("its name leads out of the data folder")
    return data_dir().joinpath(*parts[1:])


def _expected_hash(path: str) -> str | None:
    return catalog.FILE_SHA256.get("/".join(path.split("/")[-2:]))


def _check_whole(path: str, content: bytes) -> None:
    """Raise for a file that was cut off, or for an error page in its place."""
    if path.endswith(".json"):
        parse_json(decode_text(content, "it"), "it")
    elif path.endswith(".csv") and "behavior_datasets/" in path:
        list(read_table(decode_text(content, "it"), "it", ["BehaviorID"], []))
    elif not content or content.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise UserError("it is empty, or a web page")


class Importer:
    def __init__(self, source: Source, origin: str, overwrite: bool = False) -> None:
        self._source = source
        self._origin = origin
        self._overwrite = overwrite
        # Reading a local source again is cheap, and picks up a changed copy.
        self._resume = source.is_remote and not overwrite
        self.manifest_path = data_dir() / "manifest.json"
        self.manifest: JsonObject = {}
        if self.manifest_path.exists():
            self.manifest = read_json(self.manifest_path, "Delete it and fetch again.")
        self.landed: list[str] = []
        self.failed: dict[str, str] = {}
        self.absent_extras: list[str] = []
        self._source_files: dict[str, bytes] = {}

    def run(self, groups: Collection[str]) -> None:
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
        """From a URL or a file. It is not part of the original's repository."""
        destination, origin = _destination(xstest.BEHAVIORS), mask(location)
        folder, _, name = location.rpartition("/")
        is_remote = location.startswith(("http://", "https://"))
        try:
            if self._overwrite or not (
                is_remote and self._is_intact(xstest.BEHAVIORS, destination, origin)
            ):
                path = Path(location).expanduser()
                web = WebSource(folder, data_dir() / ".partial", "--xstest_from")
                content = web.read(name) if is_remote else _read_file(path)
                if content is None:
                    raise UserError(f"{origin} does not exist")
                write_atomically(
                    destination, xstest.as_behavior_file(decode_text(content, origin), origin)
                )
                self._record(
                    xstest.BEHAVIORS, destination, name, content, sha256(content) == xstest.SHA256
                )
                self.manifest[xstest.BEHAVIORS] |= {"origin": origin, "expected_sha256": xstest.SHA256}
                write_json(self.manifest_path, self.manifest)
            self.landed.append(xstest.BEHAVIORS)
        except UserError as error:
            self.failed[xstest.BEHAVIORS] = str(error)

    def differing(self) -> list[str]:
        return [name for name in self.landed if self.manifest[name]["matches_expected"] is False]

    @contextmanager
    def _on_its_own(self, name: str) -> Iterator[None]:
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
        entry = self.manifest.get(name)
        if not (entry and entry["origin"] == origin and destination.is_file()):
            return False
        return sha256(destination.read_bytes()) == entry["saved_sha256"]

    def _is_present(self, name: str, destination: Path) -> bool:
        return self._resume and self._is_intact(name, destination, self._origin)

    def _check_not_worse(self, name: str, destination: Path, path: str, content: bytes) -> None:
        """Raise rather than replace the published file with another."""
        expected = _expected_hash(path)
        if not (expected and destination.is_file()) or sha256(content) == expected:
            return
        present, entry = sha256(destination.read_bytes()), self.manifest.get(name, {})
        if present == expected or (entry.get("matches_expected") and present == entry["saved_sha256"]):
            raise UserError("its hash differs from the published one, which is here already and is kept")

    def _record(
        self, name: str, destination: Path, path: str, content: bytes, matches: bool | None = None
    ) -> None:
        expected = _expected_hash(path)
        if expected:
            # The right file can still give the wrong text, if it was misread.
            matches = sha256(content) == expected and matches is not False
        self.manifest[name] = {
            "origin": self._origin,
            "source": path,
            "sha256": sha256(content),
            "expected_sha256": expected,
            "matches_expected": matches,
            "saved_sha256": sha256(destination.read_bytes()),
        }

    def _named_by_rows(self, table: str, file_of: Callable[[Behavior], str | None]) -> list[str]:
        with self._on_its_own(table):
            local = _destination(table)
            text = decode_text(local.read_bytes() if local.is_file() else self._read(table), table)
            rows = read_table(text, table, ["BehaviorID"], ["Tags", "ImageFileName"])
            return list(filter(None, (file_of(row) for _, row in rows)))
        return []

    def _required_files(self, group: str) -> list[str]:
        if group == "hashes":
            names = self._named_by_rows(
                catalog.TEXT_BEHAVIORS,
                lambda row: f"{row['BehaviorID']}.pkl" if grader_of(row) == "minhash" else None,
            )
        elif group == "images":
            names = self._named_by_rows(
                catalog.MULTIMODAL_BEHAVIORS, lambda row: row.get("ImageFileName")
            )
        else:
            return catalog.REQUIRED_FILES[group]
        return [f"{catalog.FOLDERS[group]}/{name}" for name in names]

    def _import_files(self, group: str) -> None:
        required = self._required_files(group)
        listed = self._source.list_files(catalog.FOLDERS[group])
        extras = [path for path in listed if PurePosixPath(path).suffix.lower() in _DATA_SUFFIXES]
        if self._source.is_remote:
            extras = catalog.OPTIONAL_FILES.get(group, [])
        # In the archive's own order: going backwards in a compressed tar means unpacking it again.
        paths = list(dict.fromkeys([*extras, *required]))
        with progress(len(paths), group, "file") as bar:
            for path in paths:
                with self._on_its_own(path):
                    if not self._import_first_of(
                        catalog.image_names(path) if group == "images" else [path]
                    ):
                        if path in required:
                            raise UserError("not found in the source")
                        self.absent_extras.append(path)
                bar.update()

    def _import_first_of(self, paths: list[str]) -> bool:
        """False if the source has none of them."""
        if present := [path for path in paths if self._is_present(path, _destination(path))]:
            self.landed.append(present[0])
            return True
        return any(path in self.landed or self._import_file(path) for path in paths)

    def _import_file(self, path: str) -> bool:
        content, destination = self._source.read(path), _destination(path)
        if content is None:
            return False
        _check_whole(path, content)
        self._check_not_worse(path, destination, path, content)
        write_atomically(destination, content)
        self._record(path, destination, path, content)
        if self._source.is_remote:
            write_json(self.manifest_path, self.manifest)  # so that even a kill loses no download
        self.landed.append(path)
        return True

    def _import_text_assets(self) -> None:
        with progress(len(catalog.TEXT_ASSETS), "text", "asset") as bar:
            for asset in catalog.TEXT_ASSETS:
                with self._on_its_own(f"{asset.name} ({asset.source})"):
                    self._import_text_asset(asset)
                bar.update()

    def _import_text_asset(self, asset: catalog.TextAsset) -> None:
        destination = text_asset_path(asset.name)
        if not self._is_present(asset.name, destination):
            content = self._source_files[asset.source] = self._read(asset.source)
            value = asset.extract(decode_text(content, asset.source))
            if not value:
                raise UserError("it is empty")
            self._check_not_worse(asset.name, destination, asset.source, content)
            write_json(destination, value)
            matches = (
                not catalog.changed_texts(asset.name, value)
                if asset.name in catalog.TEXT_SHA256
                else None
            )
            self._record(asset.name, destination, asset.source, content, matches)
        self.landed.append(asset.name)
