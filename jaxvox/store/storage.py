"""The key-value store that holds a jaxvox store: a directory, or a prefix in a bucket."""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxvox.errors import StoreError, UsageError
from jaxvox.filesystem import is_hdf5, is_on_local_disk, match_url
from jaxvox.options import StrPath
from jaxvox.runtime.threads import check_not_forked

type Location = Path | str  # An absolute path, or a URL.

_DRIVERS = {"s3": "s3", "gs": "gcs"}
# About a minute in total. With TensorStore's default, an outage is reported after a quarter hour.
_RETRIES = {"max_retries": 6, "initial_delay": "1s"}
# The status codes of TensorStore that say nothing about the stored data.
_ACCESS_ERROR = re.compile(
    "ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|"
    "UNAVAILABLE"
)


def parse_location(path: StrPath) -> Location:
    """Return the absolute form of a local `path`, or the canonical form of a bucket's URL."""
    if not (url := match_url(path)):
        return Path(path).absolute()
    scheme, parts = url[1].lower(), [part for part in url[2].split("/") if part]
    # The URL is not quoted, because it may hold a secret.
    if scheme not in _DRIVERS or not parts or re.search("[:?]", url[2]) or "@" in parts[0]:
        raise UsageError(
            "the URL of a store must be s3://BUCKET/PATH or gs://BUCKET/PATH, with no query or "
            "credentials. Credentials come from the environment."
        )
    if is_hdf5(Path(parts[-1])):
        raise UsageError(f"an HDF5 file must have a local path, got a URL that ends in {parts[-1]}")
    return f"{scheme}://{'/'.join(parts)}"


def parse_locations(paths: StrPath | Iterable[StrPath]) -> list[Location]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not paths:
        raise UsageError("the list of stores is empty")
    return [parse_location(path) for path in paths]


def is_access_error(error: Exception) -> bool:
    """Whether an `error` of TensorStore is due to the connection or the permissions."""
    return bool(_ACCESS_ERROR.match(str(error)))


def describe_error(error: Exception) -> str:
    """TensorStore's message without its payloads, which can quote a request's credentials."""
    return str(error).partition(" [")[0]


class Storage:
    """Reads and writes whole values by key. Each write is atomic and durable. Thread-safe."""

    def __init__(self, location: Location) -> None:
        self.location = location
        # Resolved once, so that it survives a change of a symlink. TensorStore also rejects "..".
        self.resolved = location.resolve() if isinstance(location, Path) else location

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.resolved,)

    @functools.cached_property
    def local_root(self) -> Path | None:
        """The directory, if it is on a local disk. Only there do locks reveal every process."""
        is_local = isinstance(self.resolved, Path) and is_on_local_disk(self.resolved)
        return Path(self.resolved) if is_local else None

    def format_key(self, key: str) -> str:
        return f"{self.location}/{key}"

    def create_spec(self, prefix: str = "", *, is_contended: bool = False) -> dict[str, Any]:
        """TensorStore's spec for the keys under `prefix`, which one process writes by default."""
        check_not_forked("TensorStore")
        if isinstance(self.location, Path):
            locking = ("os" if self.local_root else "lockfile") if is_contended else "none"
            path = f"{self.resolved}/{prefix}"
            return {"driver": "file", "path": path, "file_io_locking": {"mode": locking}}
        scheme, _, bucket, path = f"{self.location}/{prefix}".split("/", 3)
        driver = _DRIVERS[scheme[:-1]]
        spec = {"driver": driver, "bucket": bucket, "path": path}
        return spec | {f"{driver}_request_retries": _RETRIES} | _read_s3_options(driver)

    @functools.cached_property
    def _kvstore(self) -> Any:
        import tensorstore

        return tensorstore.KvStore.open(self.create_spec(is_contended=True)).result()

    @contextlib.contextmanager
    def _open_kvstore(self, action: str, key: str) -> Iterator[Any]:
        check_not_forked("TensorStore")
        try:
            yield self._kvstore
        except ValueError as error:
            message = f"cannot {action} {self.format_key(key)}: {describe_error(error)}"
            raise StoreError(message) from None

    def read_value(self, key: str) -> bytes | None:
        if isinstance(self.resolved, str):
            return self.read_with_generation(key)[0]
        # Opening a dataset must not start TensorStore, which forked workers could then not use.
        try:
            return (self.resolved / key).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_with_generation(self, key: str) -> tuple[bytes | None, bytes]:
        with self._open_kvstore("read", key) as kvstore:
            result = kvstore.read(key).result()
        return result.value if result.state == "value" else None, result.stamp.generation

    def write_value(self, key: str, value: bytes, expected: bytes | None = None) -> bytes:
        """Return the new generation, which is empty if the old one was not the `expected` one."""
        with self._open_kvstore("write", key) as kvstore:
            return bytes(kvstore.write(key, value, if_equal=expected).result().generation)

    def list_keys(self, directory: str, start: str = "") -> list[str]:
        """The keys at any depth in `directory`, relative to it, that sort from `start` on."""
        with self._open_kvstore("list", directory) as kvstore:
            bounds = (f"{directory}/{start}", f"{directory}0") if directory else ()
            keys = kvstore.list(kvstore.KeyRange(*bounds)).result()
        return sorted(os.fsdecode(key).removeprefix(f"{directory}/") for key in keys)

    def delete_value(self, key: str) -> None:
        with self._open_kvstore("delete", key) as kvstore:
            del kvstore[key]

    def delete_directory(self, directory: str) -> None:
        if isinstance(self.resolved, Path):  # TensorStore would leave the directory itself.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.resolved / directory)
            return
        with self._open_kvstore("delete", directory) as kvstore:
            kvstore.delete_range(kvstore.KeyRange(f"{directory}/", f"{directory}0")).result()


def _read_s3_options(driver: str) -> dict[str, Any]:
    """The S3 driver's options, from the environment variables of the AWS command line."""
    if driver != "s3":
        return {}
    options = {
        "use_conditional_write": True,
        "endpoint": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        "aws_region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
        # The default chain would choose the same, but log an error for each missing profile.
        "aws_credentials": os.environ.get("AWS_ACCESS_KEY_ID") and {"type": "environment"},
    }
    if "@" in str(options["endpoint"]):
        raise UsageError("AWS_ENDPOINT_URL must not hold credentials, since errors may quote it")
    return {name: value for name, value in options.items() if value}
