"""Shapes to training data for implicit-field networks, by IM-NET's method, in JAX."""

import lazy_loader

from jaxvox.runtime import threads as threads  # Registers the fork handler on import.

# The public names are listed in __init__.pyi. Each is imported on first use, so that the CLI
# prints `--help` without loading JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
