"""Reads text and JSON as people save them, and writes so that a crash leaves no partial file."""

import hashlib
import json
import os
import tempfile
import uuid
from collections import Counter
from itertools import count
from pathlib import Path
from typing import Any

from harmbench.support.errors import UserError

JsonObject = dict[str, Any]
StrPath = str | os.PathLike[str]

# Limits, far above anything real.
MOST_FILE_BYTES = 2**31
MOST_TABLE_BYTES = 2**28
MOST_CONFIG_BYTES = 2**22
MOST_FIELD_CHARACTERS = 2**23

_BINARY_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"): "a spreadsheet or an archive",
    (b"PAR1",): "a Parquet file",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file",
}


def decode_text(content: bytes, source: object, errors: str = "strict") -> str:
    """The file's text, with plain line ends."""
    for signatures, kind in _BINARY_FORMATS.items():
        if content.startswith(signatures):
            raise UserError(f"{source} is {kind}, not text. Save it as UTF-8 text or CSV.")
    encoding = json.detect_encoding(content).removesuffix("-sig")
    try:
        text = content.decode(encoding, errors)
    except UnicodeDecodeError as error:
        # A guessed code page could change a prompt without anyone noticing.
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{source}, line {line}: byte 0x{content[error.start]:02x} is not valid {encoding.upper()}. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def check_size(size: int, source: object, most_bytes: int = MOST_FILE_BYTES) -> None:
    """Raise if a file is beyond its limit."""
    if size > most_bytes:
        raise UserError(f"{source} is larger than {most_bytes >> 20:,} MiB, the limit for such a file.")


def read_text(
    path: StrPath, remedy: str = "", most_bytes: int = MOST_FILE_BYTES, errors: str = "strict"
) -> str:
    """A text file's content. `remedy` tells the user how to get it if it is absent."""
    return decode_text(read_bytes(path, remedy, most_bytes), path, errors)


def read_bytes(path: StrPath, remedy: str = "", most_bytes: int = MOST_FILE_BYTES) -> bytes:
    """Return a file's content. Raises a UserError if the file is absent or larger than `most_bytes`."""
    try:
        with open(path, "rb") as file:
            check_size(size := os.fstat(file.fileno()).st_size, path, most_bytes)
            # A pipe has no size until it has been read.
            content = file.read(-1 if size else most_bytes + 1)
        check_size(len(content), path, most_bytes)
        return content
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.", remedy) from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder, but a file is needed.") from None


def read_json(path: StrPath, remedy: str = "") -> Any:
    """`remedy` tells the user how to get a good file if this one is absent or damaged."""
    return parse_json(read_text(path, remedy), path, remedy)


def parse_json(text: str, path: StrPath, remedy: str = "") -> Any:
    """The JSON's value. A repeated key is an error, since one of the two would be lost."""

    def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path} has the duplicate key {key!r}. Keep one of them.")
        return mapping

    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is cut off or is not JSON (line {error.lineno}, column {error.colno}: {error.msg}).",
            remedy,
        ) from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path} is nested too deeply, or holds a number with thousands of digits."
        ) from None


def write_atomically(path: StrPath, content: bytes) -> None:
    """Replace the file in one step, creating its folder if need be."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        temporary.unlink(missing_ok=True)


def _to_plain(value: object) -> object:
    # Methods' logs often hold NumPy or torch numbers.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def to_json(value: object, indent: int | None = None) -> str:
    """JSON text, for NumPy and torch values too."""
    return json.dumps(value, indent=indent, default=_to_plain)


def write_json(path: StrPath, value: object) -> None:
    """Replace the file in one step, indented as the original's are."""
    write_atomically(path, to_json(value, indent=4).encode())


def digest(value: object) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def folder_for_sockets(bytes_added: int) -> str:
    """The temporary folder, or /tmp if that is too long: a socket's path has at most 107 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) + bytes_added <= 107 else "/tmp"


def spare_name(path: Path) -> Path:
    """An unused name under which to keep a file that is being replaced. `*.json` does not match it."""
    names = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def keep_copy(path: Path) -> Path:
    """Copy a file that is about to lose some of its content to a spare name, and return that."""
    spare = spare_name(path)
    write_atomically(spare, path.read_bytes())
    return spare
