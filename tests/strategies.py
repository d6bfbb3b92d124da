"""Hypothesis strategies. The caller fixes each grid's shape, to limit JIT compilations."""

import numpy as np
from hypothesis import strategies as st

ANY_BYTES = st.binary(max_size=2)


def create_special_grids(shape):
    index = np.indices(shape)
    last = np.reshape(shape, (-1,) + (1,) * len(shape)) - 1
    return {
        "empty": np.zeros(shape, bool),
        "full": np.ones(shape, bool),
        "one voxel": (index == last // 2).all(0),
        "far corner": (index == last).all(0),
        "checkerboard": index.sum(0) % 2 == 0,
        "wall": index[-1] == 0,
        "all walls": ((index == 0) | (index == last)).any(0),
    }


@st.composite
def draw_grids(draw, shape):
    """Draw noise of varying density, with random boxes set or cleared."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    grid = rng.random(shape) < draw(st.sampled_from([0, 0, 0.001, 0.05, 0.5, 0.7, 1]))
    for is_solid in draw(st.lists(st.booleans(), max_size=4)):
        grid[tuple(slice(*sorted(rng.integers(0, size + 1, 2))) for size in shape)] = is_solid
    return grid


@st.composite
def draw_corruptions(draw, content, inserted=ANY_BYTES):
    """Draw `content` with a few bytes inserted, replaced or removed, or truncated."""
    offset = draw(st.integers(0, min(len(content), 250) - 1) | st.integers(0, len(content) - 1))
    removed_count = draw(st.sampled_from([0, 1, 1, 1, 4, len(content)]))
    return content[:offset] + draw(inserted) + content[offset + removed_count :]
