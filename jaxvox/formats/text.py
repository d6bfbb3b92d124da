"""Tokenizing and number parsing for text mesh formats."""

import codecs
import io
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError
from jaxvox.runtime.threads import map_in_parallel

# Ctrl-Z ends a file for DOS, and NUL for C.
PADDING = b" \t\r\n\0\x1a"
_WHITESPACE_TABLE = bytes.maketrans(b"\t\r", b" \n")
_BLOCK_BYTES = 2**21
# A block may end after any line without a continuation backslash.
_UNCONTINUED_LINE = re.compile(rb"[\r\n][^\\\r\n]++(?=[\r\n])")


def strip_bom(content: bytes) -> bytes:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ReadError("the file is UTF-16 text. Save it as UTF-8.")
    return content.removeprefix(codecs.BOM_UTF8)


def normalize_lines(content: bytes) -> bytes:
    """Strip comments, replace tabs by spaces, and convert line endings to LF."""
    text = strip_bom(content)
    # Searching for one byte is twenty times as fast as any of these passes.
    if b"\r" in text or b"\t" in text:
        text = text.replace(b"\r\n", b"\n").translate(_WHITESPACE_TABLE)
    if b"#" in text:
        text = re.sub(rb"#(?!INF|IND|[QS]NAN).*", b"", text)
    if b"#" in text:  # Microsoft's C library prints non-finite values as "1.#INF" and similar.
        text = re.sub(rb"#.*", b"", re.sub(rb"1\.#(INF|IND|[QS]NAN)\d*", b"nan", text))
    return text


def map_text_blocks[Result](function: Callable[[bytes], Result], content: bytes) -> list[Result]:
    """Apply `normalize_lines`, then `function`, to cache-sized blocks of lines in parallel."""
    offsets = [0]
    while line := _UNCONTINUED_LINE.search(content, offsets[-1] + _BLOCK_BYTES):
        offsets.append(line.end())

    def process_block(span: tuple[int, int | None]) -> Result:
        block = content[slice(*span)]
        return function(normalize_lines(block if span[1] else block.rstrip(PADDING)))

    return map_in_parallel(process_block, itertools.zip_longest(offsets, offsets[1:]))


def parse_numbers(text: bytes, location: str, columns: range | None = None) -> NDArray[Any]:
    """Parse all numbers of `text` into a 1D array, or only `columns` of each line into a 2D one.

    The result is float64, or int64 if `text` holds only unsigned integers. Those parse three
    times as fast, and without the GIL. `location`, such as "a face", is for the error message.
    """
    try:
        if columns:
            return np.loadtxt(io.BytesIO(text), usecols=columns, ndmin=2)
        if not text.translate(None, b"0123456789 \n"):
            # For whitespace alone, NumPy would return a spurious number.
            integers = np.fromstring(b"" if text.isspace() else text, np.int64, sep=" ")
            if integers.max(initial=0) < 2**53:
                return integers
        return np.loadtxt([text.replace(b"\n", b" ").decode("ascii")], ndmin=1)
    except ValueError as error:
        message = f"{location} is truncated or has an invalid number, such as a decimal comma"
        raise ReadError(message) from error


def index_tokens(text: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return token byte offsets and each non-blank line's first token, both with end sentinels."""
    characters = np.frombuffer(b"\n" + text, np.uint8)
    is_space = characters <= ord(" ")
    tokens = np.flatnonzero(is_space[:-1] & ~is_space[1:])
    newlines = np.flatnonzero(characters == ord("\n"))
    line_starts = np.append(tokens.searchsorted(newlines), len(tokens))
    return np.append(tokens, len(text)), line_starts[np.diff(line_starts, append=-1) != 0]


def validate_integers(values: NDArray[Any]) -> NDArray[np.int64]:
    """Convert indices or counts, which may have been parsed as floats, to int64."""
    if values.dtype.kind == "f" and not np.all((abs(values) < 2**53) & (values == values.round())):
        raise ReadError("a face has a non-integer index or count")
    return values.astype(np.int64, copy=False)
