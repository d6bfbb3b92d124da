"""How much memory a process may use, and what happens when it runs out."""

import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path

from jaxvox.errors import ReadError

OUT_OF_MEMORY = "there is not enough memory for it"

_XLA_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory")
_CGROUP_MEMBERSHIPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller in a line of the memberships: none for cgroups v2, and "memory" for v1.
_CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def get_usable_bytes() -> int:
    """The available memory, or less if a cgroup limits it, as in a container or a Slurm job."""
    import psutil

    return min([psutil.virtual_memory().available, *_read_cgroup_limits()])


def _read_cgroup_limits() -> Iterator[int]:
    lines = _CGROUP_MEMBERSHIPS.read_text().splitlines() if _CGROUP_MEMBERSHIPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if file := _CGROUP_LIMIT_FILES.get(controller):
            group = Path(path.lstrip("/"))
            for ancestor in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
                    yield int((_CGROUP_ROOT / controller / ancestor / file).read_text())


@contextlib.contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Raise `ReadError` if Python, the OS or XLA fails to allocate, which skips the input."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        is_xla = isinstance(error, RuntimeError) and _XLA_OUT_OF_MEMORY.search(str(error))
        if is_xla or isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM:
            raise ReadError(OUT_OF_MEMORY) from error
        raise
