"""The file format: an uncompressed `.npz` whose `header` member is JSON.

The header holds `format`, `version`, `library`, `kind` and `content`. There, `{"$array": key}`
stands for the member of that name, and a key that itself starts with "$" is written with a second
one. Nothing in a file is executed or used as a path.
"""

import io
import json
import math
import os
import re
import uuid
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfbayes.annotations import Stored
from tfbayes.errors import ModelError
from tfbayes.runtime.memory import require_memory
from tfbayes.version import VERSION

FORMAT = "tfbayes"
FORMAT_VERSION = 4
MAX_BYTES = 2**36
TEMPORARY_SUFFIX = ".tfbayes-tmp"


def local_path(path: str | os.PathLike) -> Path:
    """With `~` as the home folder. A URL is refused, where `Path` would take it for a folder."""
    # `Path` has already dropped one slash from a URL that was passed through it.
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise ModelError(
            f"{path} is a URL, and tfbayes reads and writes only local paths, which it can lock "
            "and replace atomically. Use a local or a mounted folder, and copy the files."
        )
    return Path(path).expanduser()


def write(path: str | os.PathLike, kind: str, content: dict[str, Stored]) -> None:
    """Write atomically: a failure leaves any earlier file at `path` whole."""
    members = _members(kind, content)
    write_atomically(local_path(path), lambda file: np.savez(file, allow_pickle=False, **members))


def write_atomically(path: Path, fill: Callable[[BinaryIO], None]) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        reason = f"Could not write ({error.strerror or error}); any earlier file is unchanged"
        raise OSError(error.errno, reason, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def _members(kind: str, content: dict[str, Stored]) -> dict[str, Stored]:
    arrays: dict[str, Stored] = {}

    def set_arrays_aside(value: Stored, key: str) -> Stored:
        if isinstance(value, dict):
            return {
                "$" * str(name).startswith("$") + str(name): set_arrays_aside(part, f"{key}.{name}")
                for name, part in value.items()
            }
        if isinstance(value, list | tuple):
            return [set_arrays_aside(part, f"{key}.{index}") for index, part in enumerate(value)]
        if isinstance(value, np.ndarray):
            member = "".join(c if c.isalnum() or c in "._" else "_" for c in key[1:])
            while member in arrays or member in ("header", "file", "allow_pickle"):
                member += f"_{len(arrays)}"
            arrays[member] = value
            return {"$array": member}
        return value.item() if isinstance(value, np.generic) else value

    header = {"format": FORMAT, "version": FORMAT_VERSION, "library": VERSION, "kind": kind}
    text = json.dumps({**header, "content": set_arrays_aside(content, "")})
    return {"header": np.array(text.encode()), **arrays}


def to_bytes(content: dict[str, Stored]) -> bytes:
    """A message for another worker. Like a file, it can hold no code."""
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **_members("message", content))
    return buffer.getvalue()


def from_bytes(message: bytes) -> dict[str, Stored]:
    with np.load(io.BytesIO(message), allow_pickle=False) as arrays:
        return _parse(arrays, "A worker's message")[1]


def read(path: str | os.PathLike, max_bytes: int = MAX_BYTES) -> tuple[str, dict[str, Stored]]:
    """The kind and the content of a file."""
    with open(path, "rb") as file:
        try:
            _check_sizes(file, path, max_bytes)
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                return _parse(arrays, path)
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # zipfile, NumPy and json each raise many kinds.
            raise damaged(path, error) from error


def damaged(path: str | os.PathLike, error: Exception) -> ModelError:
    return ModelError(
        f"{path} is truncated, damaged or not a tfbayes file ({error}). Restore it from a copy, "
        "or run the method again."
    )


def _check_sizes(file: BinaryIO, path: str | os.PathLike, max_bytes: int) -> None:
    """Check what the members declare before any memory is set aside for them."""
    total = 0
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                if np.lib.format.read_magic(stream) != (1, 0):
                    raise ValueError("unknown array format")
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
                offset = stream.tell()
            if dtype.kind not in "biuf" and member.filename != "header.npy":
                raise ValueError(f"it holds an array of {dtype}, not of numbers")
            declared = math.prod(shape) * dtype.itemsize
            total += declared
            if total > max_bytes:
                raise ModelError(
                    f"{path} declares a size of at least {total / 1e9:,.3g} GB, past the limit of "
                    f"{max_bytes / 1e9:,.3g} GB. If you trust the file, raise max_bytes."
                )
            # An array that is read to the member's very end has its checksum tested.
            if declared != member.file_size - offset:
                raise ValueError("an array is not as long as it declares")
    require_memory(total, f"Loading {path}", "Load it on a machine with more memory.")


def _parse(arrays: Stored, path: str | os.PathLike) -> tuple[str, dict[str, Stored]]:
    text = arrays["header"].item()
    header = json.loads(text)
    if header["format"] != FORMAT:
        raise ValueError("unknown format")
    if header["version"] > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {header['version']}, from tfbayes "
            f"{header.get('library')}, which is newer than the version {FORMAT_VERSION} that "
            f"tfbayes {VERSION} reads. Upgrade tfbayes."
        )
    loaded: dict[str, np.ndarray] = {}

    def fetch(node: dict[str, Stored]) -> Stored:
        if set(node) != {"$array"}:
            return {name.removeprefix("$"): part for name, part in node.items()}
        if node["$array"] not in loaded:
            loaded[node["$array"]] = arrays[node["$array"]]
        return loaded[node["$array"]]

    return header["kind"], json.loads(text, object_hook=fetch)["content"]


def read_kind(path: Path, kind: str, remedy: str) -> dict[str, Stored]:
    """The content of a file that must exist, and be whole and of `kind`."""
    try:
        found, content = read(path)
    except FileNotFoundError as error:
        raise ModelError(f"{path} is missing. {remedy}") from error
    except ModelError as error:
        raise ModelError(f"{error} {remedy}") from error
    if found != kind:
        raise ModelError(f"{path} holds a {found!r}, not a {kind!r}. {remedy}")
    return content
