"""HSP's 256³ ShapeNet: unique 16³ blocks `b`, and a 16³ table `bi` of 1-based block indices."""

from collections.abc import Mapping

import numpy as np

from jaxvox.errors import ReadError
from jaxvox.formats.arrays import LazyArray
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.grids.voxels import PackedVoxels

_BLOCK_SHAPE = (16, 16, 16)


def is_hsp(arrays: Mapping[str, LazyArray]) -> bool:
    """Either array identifies the format, so that a corrupt file is not read as a plain grid."""
    return "bi" in arrays or any(
        array.shape[1:] == _BLOCK_SHAPE and (name == "b" or array.shape[0] > 1)
        for name, array in arrays.items()
    )


def assemble_blocks(arrays: Mapping[str, LazyArray]) -> TransformedGrid:
    """Assemble the grid, swap axes 0 and 2, and flip axis 2, giving ShapeNet v2's axes (y up)."""
    shapes = {name: array.shape for name, array in arrays.items()}
    b_shape = shapes.get("b", ())
    if b_shape[1:] != _BLOCK_SHAPE or shapes.get("bi") != _BLOCK_SHAPE or b_shape[0] > 2**13:
        raise ReadError(
            "truncated or corrupt HSP file: expected `b` (N, 16, 16, 16) and "
            f"`bi` (16, 16, 16), got {shapes}"
        )
    blocks, table = arrays["b"][:, :, :, :], arrays["bi"][:, :, :]
    occupied = blocks == 1
    if np.count_nonzero(occupied) != np.count_nonzero(blocks):
        raise ReadError("corrupt HSP file: `b` has values other than 0 and 1")
    if not np.isin(table, np.arange(1, len(blocks) + 1)).all():
        raise ReadError(f"corrupt HSP file: `bi` must hold integers from 1 to {len(blocks)}")
    # Column-major order makes `occupied.T` contiguous: (k, j, i, block). A row of 16 is one uint16.
    rows = np.zeros((16, 16, len(blocks)), np.uint16)
    for i in range(16):
        rows |= occupied.T[:, :, i].astype(np.uint16) << 15 - i
    assembled = rows[:, :, table.T[..., ::-1].astype(np.intp) - 1].transpose(2, 0, 3, 1, 4)
    words = np.ascontiguousarray(assembled).view(np.uint32).reshape(256, 256, 8)
    return TransformedGrid.from_grid(PackedVoxels(words, 256))
