"""The `jaxvox` command: argument parsing, summaries, previews and process setup."""

from jaxvox.cli.app import main

__all__ = ["main"]
