"""The metadata of an HDF5 dataset in IM-NET's layout: its attributes and its list of names."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxvox.errors import JaxvoxError, ReadError, StoreError, UsageError
from jaxvox.filesystem import is_hdf5
from jaxvox.formats.hdf5 import LOCKED
from jaxvox.names import normalize_name, read_names

# What h5py, and parsing the attributes that it returns, raise for corrupt metadata.
METADATA_ERRORS = OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError


def get_names_path(path: Path) -> Path:
    return path.with_suffix(".txt")


def encode_names(names: Sequence[str]) -> bytes:
    """The content of a .txt file that lists `names`, one per line."""
    for name in names:
        if re.search("[\n\r\ud800-\udfff]", name):
            raise UsageError(f"shape name {name!r} must be one line of UTF-8. Rename its file.")
    return "".join(f"{name}\n" for name in names).encode()


def hash_names(names: Sequence[str]) -> str:
    return hashlib.sha256(encode_names(names)).hexdigest()


def read_names_file(path: Path) -> list[str] | None:
    return read_names(file) if (file := get_names_path(path)).is_file() else None


def read_shape_names(path: Path) -> list[str] | None:
    """The names in the .txt beside `path`. If that is missing or superseded, the embedded ones."""
    listed, attributes = read_names_file(path), read_attributes(path)
    is_superseded = listed and hash_names(listed) == attributes.get("jaxvox_replaced_names_sha256")
    if "jaxvox_names" in attributes and (listed is None or is_superseded):
        return list(json.loads(attributes["jaxvox_names"]))
    return listed


@contextlib.contextmanager
def translate_metadata_errors(path: Path) -> Iterator[None]:
    """Raise a `StoreError` that names `path` for whatever corrupt metadata makes h5py raise."""
    try:
        yield
    except BlockingIOError as error:
        raise StoreError(f"{path} is {LOCKED}") from error
    except ReadError as error:
        raise StoreError(f"{path}: {error}") from error
    except (JaxvoxError, PermissionError):
        raise
    except METADATA_ERRORS as error:
        raise StoreError(
            f"{path} is not a valid HDF5 file: it is truncated, has corrupt metadata, or links to "
            f"missing data ({error})"
        ) from error


def read_provenance(path: Path) -> tuple[dict[str, Any], str] | None:
    """The settings and the digest of the names, if jaxvox wrote this file."""
    attributes = read_attributes(path)
    if not {"jaxvox_settings", "jaxvox_names_sha256"} <= attributes.keys():
        return None
    return json.loads(attributes["jaxvox_settings"]), attributes["jaxvox_names_sha256"]


def read_attributes(path: Path) -> dict[str, Any]:
    import h5py

    if not h5py.is_hdf5(path):
        return {}
    with translate_metadata_errors(path), h5py.File(path) as file:
        names = [name for name in file.attrs if name.startswith("jaxvox_")]
        # HDF5 crashes on reading a string attribute whose type is corrupt.
        if not all(h5py.check_string_dtype(file.attrs.get_id(name).dtype) for name in names):
            raise TypeError(f"the attributes {names} must be strings")
        return {name: file.attrs[name] for name in names}


def is_jaxvox_output(path: Path) -> bool:
    with contextlib.suppress(StoreError, *METADATA_ERRORS):
        return is_hdf5(path) and path.is_file() and bool(read_provenance(path))
    return False


def read_stack_names(path: Path, count: int) -> list[str] | None:
    """The names in the .txt beside a file of `count` shapes in IM-NET's layout."""
    if not is_hdf5(path):
        return None
    import h5py

    with h5py.File(path) as file:
        if "voxels" not in file or not any(re.fullmatch(r"points_\d+", name) for name in file):
            return None
    if (listed := read_shape_names(path)) is None:
        return None
    names = [normalize_name(name).strip() for name in listed]
    if len(names) != count or len(set(names)) != count:
        raise ReadError(
            f"{get_names_path(path).name} does not list its {count:,} shapes exactly once each. "
            "Restore that file, or remove it to name the shapes by index."
        )
    return names
