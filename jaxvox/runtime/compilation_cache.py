"""The cache of compiled executables that the command and the worker processes share.

JAX's own cache writes entries in place without a checksum and never replaces one, so a corrupt
entry can crash every later run or change its samples.
"""

import contextlib
import os
import tempfile
import zlib
from pathlib import Path

import jax

from jaxvox.runtime.private_api import install_compilation_cache

MAX_CACHE_BYTES = 2**30


def enable_compilation_cache() -> None:
    """Cache executables between runs, unless JAX_COMPILATION_CACHE_DIR selects another cache.

    Write access to the cache allows code execution as this user, so the directory must be private.
    """
    if os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        return
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxvox")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):
        return  # No writable home directory, as in many containers: run without a cache.
    if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # No checksums there.
        install_compilation_cache(CompilationCache(directory / "executables"))


class CompilationCache:
    """Implements JAX's `CacheInterface`. Any failure is a silent cache miss."""

    def __init__(self, directory: Path) -> None:
        self._path = directory  # The attribute name that JAX reads.

    def get(self, key: str) -> bytes | None:
        try:
            entry = (path := self._path / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry[4:] if entry[:4] == _compute_checksum(key, entry[4:]) else None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path, delete_on_close=False) as file:
                file.write(_compute_checksum(key, value) + value)
                file.close()
                Path(file.name).replace(self._path / key)
            self._evict_least_recently_used()

    def _evict_least_recently_used(self) -> None:
        statuses = {path: path.stat() for path in self._path.iterdir()}
        total_bytes = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
            total_bytes += statuses[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


def _compute_checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)
