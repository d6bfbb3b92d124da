"""Synchronizing the processes of a `jax.distributed` run. A single process needs no coordinator.

They communicate through the coordinator's key-value store. Unlike a collective, that can wait for a
slow process without a timeout, and still detect at once that another has failed.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

import jax

from jaxvox.errors import StoreError, UsageError
from jaxvox.runtime.private_api import get_distributed_client
from jaxvox.runtime.threads import check_not_forked

_POLL_INTERVAL_SECONDS = 0.1
_run_ids = itertools.count()


class Hosts:
    """The processes of one run. All must call `gather_values` in the same sequence."""

    def __init__(self) -> None:
        check_not_forked("JAX")
        # This initializes the back end, a barrier across processes with a two-minute timeout.
        self.index, self.count = jax.process_index(), jax.process_count()
        self._client: Any = get_distributed_client() if self.count > 1 else None
        self._key_prefix = f"jaxvox/{next(_run_ids)}"
        self._step_ids = itertools.count()
        self._next_poll_time = 0.0

    def gather_values(self, value: Any) -> list[Any]:
        """Return every process's `value`, by process index. JSON turns tuples into lists."""
        if self.count == 1:
            return [value]
        step = f"{self._key_prefix}/{next(self._step_ids)}"
        self._client.key_value_set(f"{step}/values/{self.index}", json.dumps(value))
        self._client.key_value_set(f"{step}/ready/{self.index}", "yes")
        while len(self._client.key_value_dir_get(f"{step}/ready/")) < self.count:
            self.raise_if_failed()
            time.sleep(_POLL_INTERVAL_SECONDS)
        values = dict(self._client.key_value_dir_get(f"{step}/values/"))
        return [json.loads(values[f"{step}/values/{index}"]) for index in range(self.count)]

    def raise_if_failed(self) -> None:
        """Raise the error of any process that has failed. It is cheap enough to call often."""
        if self.count > 1 and time.monotonic() > self._next_poll_time:
            self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
            if cause := self.get_failure():
                raise StoreError(cause)

    def get_failure(self) -> str | None:
        causes = self._client.key_value_dir_get(f"{self._key_prefix}/failed/")
        return json.loads(min(causes)[1]) if causes else None

    def report_failure(self, cause: str) -> None:
        if not self.get_failure():
            self._client.key_value_set(f"{self._key_prefix}/failed/{self.index}", json.dumps(cause))


_active_hosts: list[Hosts] = []


@contextlib.contextmanager
def propagate_host_errors() -> Iterator[Hosts]:
    """If the block raises in one process, raise in all, with the cause. Blocks may be nested."""
    hosts = _active_hosts[-1] if _active_hosts else Hosts()
    if hosts.count == 1 or _active_hosts:
        yield hosts
        return
    _active_hosts.append(hosts)
    try:
        yield hosts
    except BaseException as error:
        outcome = f"failed: {error}" if isinstance(error, Exception) else "was stopped"
        hosts.report_failure(cause := f"process {hosts.index} {outcome}")
        if isinstance(error, UsageError):  # For example, an input missing only on this host.
            raise StoreError(cause) from error
        raise
    finally:
        _active_hosts.pop()
