"""Printing messages that may contain untrusted text, such as file names."""

import sys


def print_message(text: object, *, stderr: bool = False) -> None:
    """Print one line, with control characters and undecodable bytes escaped."""
    stream = sys.stderr if stderr else sys.stdout
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    line = line.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    print(line, file=stream, flush=True)
