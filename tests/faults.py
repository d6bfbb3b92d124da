"""A source processor with faults. Workers import it from here, so they have the faults too."""

import ctypes
import functools
import os
import resource
import signal
import time

from jaxvox.pipeline import executor, ingest


class FaultyProcessor(ingest.SourceProcessor):
    def __init__(self, *arguments, faults, delay):
        super().__init__(*arguments)
        self._faults, self._delay = faults, delay

    def _load_source(self, source, read_ahead):
        time.sleep(self._delay)
        match self._faults.get(source.name):
            case "crash":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                ctypes.PyDLL(None).pause()  # It holds the GIL.
        return super()._load_source(source, read_ahead)


def install_processor(set_attribute, *, delay=0, **faults):
    """Make runs use the processor. `faults` maps the names of shapes to their faults."""
    processor = functools.partial(FaultyProcessor, faults=faults, delay=delay)
    set_attribute(executor, "SourceProcessor", processor)
