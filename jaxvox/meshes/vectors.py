"""Arithmetic on vectors stored by component: three arrays, or one array of shape (3, ...).

In NumPy and in XLA this is much faster than operating on a trailing axis of length 3. It also
avoids matrix products, which have reduced precision on GPUs.
"""

from typing import Any


def subtract(a: Any, b: Any) -> list[Any]:
    return [a[i] - b[i] for i in range(3)]


def dot(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Any, b: Any) -> list[Any]:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]
