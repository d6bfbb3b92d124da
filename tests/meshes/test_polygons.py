import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from jaxvox.meshes.polygons import triangulate_polygons


@given(st.integers(0, 2**32), st.lists(st.integers(3, 40), min_size=1, max_size=4))
def test_triangulation_preserves_area_and_winding_of_simple_polygons(seed, sizes):
    rng, outlines, areas = np.random.default_rng(seed), [], []
    rotation = Rotation.random(rng=rng)
    for size in sizes:
        angles = (np.arange(size) + rng.uniform(0, 0.4, size)) * 2 * np.pi / size
        x, y = rng.uniform(0.1, 1, size) * [np.cos(angles), np.sin(angles)]
        outlines.append(rotation.apply(np.c_[x, y, 0 * x]) + 100)
        areas.append((x * np.roll(y, -1) - y * np.roll(x, -1)).sum() / 2)
    vertices, faces = triangulate_polygons(
        np.concatenate(outlines), np.arange(sum(sizes)), np.array(sizes)
    )
    a, b, c = np.moveaxis(vertices[faces], 1, 0)
    signed_areas = np.cross(b - a, c - a) @ rotation.apply([0, 0, 1]) / 2
    assert (signed_areas > 0).all()
    assert np.isclose(signed_areas.sum(), sum(areas))


def test_convex_polygon_with_collinear_corners_becomes_triangle_fan():
    outline = np.array([[0, 0, 0], [0.1, 0.1, 0], [0.3, 0.3, 0], [0, 1, 0], [-1, 0.5, 0]])
    faces = triangulate_polygons(outline, np.array([0, 1, *range(5)]), np.array([2, 5])).faces
    assert faces.tolist() == [[0, 1, 2], [0, 2, 3], [0, 3, 4]]
