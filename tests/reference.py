"""Reference implementations, written for clarity rather than speed."""

import itertools
from fractions import Fraction

import numpy as np
from scipy import ndimage

from jaxvox import Recipe, Strategy


def pad_to_cube(grid):
    padding = [max(grid.shape) - length for length in grid.shape]
    return np.pad(grid, [(n // 2, n - n // 2) for n in padding])


def resample(grid, resolution):
    grid = pad_to_cube(grid)
    size = len(grid)
    for axis in range(grid.ndim):
        slabs = []
        for j in range(resolution):
            overlapping = [
                i
                for i in range(size)
                if i * resolution < (j + 1) * size and (i + 1) * resolution > j * size
            ]
            slabs.append(grid.take(overlapping, axis).any(axis))
        grid = np.stack(slabs, axis)
    return grid


def compute_band(grid, radius):
    dilated, eroded = np.zeros_like(grid), np.ones_like(grid)
    padded = np.pad(grid, radius)
    for offset in itertools.product(range(2 * radius + 1), repeat=grid.ndim):
        neighbour = padded[tuple(slice(o, o + n) for o, n in zip(offset, grid.shape, strict=True))]
        dilated, eroded = dilated | neighbour, eroded & neighbour
    return dilated & ~eroded


def compute_recipe_band(grid, recipe, radius):
    band = compute_band(grid, radius)
    if recipe.clear_walls:
        index = np.indices(grid.shape)
        band &= ((index >= radius) & (index < len(grid) - radius)).all(0)
    return band


def find_first_occupied_in_cells(grid):
    rows = []
    for corner in itertools.product(range(0, len(grid), 2), repeat=3):
        cell = [np.add(corner, (x, y, z)) for z in (0, 1) for y in (0, 1) for x in (0, 1)]
        rows.append(next((v for v in cell if v.max() < len(grid) and grid[tuple(v)]), corner))
    return np.array(rows)


def select_structured_rows(grid, recipe):
    """Return the strategy and its rows (N, ndim). For a subset, return the whole band's rows."""
    budget = recipe.budgets[len(grid)]
    if budget == grid.size:
        return Strategy.ALL, np.argwhere(np.ones_like(grid))
    min_radius = recipe.radius if recipe.min_radius is None else recipe.min_radius
    for radius in range(recipe.radius, min_radius - 1, -1):
        rows = np.argwhere(compute_recipe_band(grid, recipe, radius))
        if len(rows) < budget or (len(rows) == budget and recipe.exact_fit):
            return Strategy.BAND, rows
    if recipe.overflow == "subset":
        return Strategy.BAND_SUBSET, rows
    rows = np.argwhere((np.indices(grid.shape) % 2 == 0).all(0))
    if len(rows) > budget:
        return Strategy.RANDOM, rows[:0]
    if recipe.overflow == "cells":
        rows = find_first_occupied_in_cells(grid)
    return Strategy.LATTICE, rows


def check_level(samples, source, recipe):
    """Assert that `samples` are a level of `source`, and return its strategy."""
    resolution = samples.resolution
    grid, budget = resample(source, resolution), recipe.budgets[resolution]
    indices, values = np.asarray(samples.indices).astype(int), np.asarray(samples.values)
    cells = indices // (samples.index_side // resolution)
    strategy, rows = select_structured_rows(grid, recipe)
    count = int(samples.num_structured)

    assert samples.strategy == strategy
    assert np.array_equal(samples.voxels, grid)
    assert cells.shape == (budget, grid.ndim)
    flat = np.ravel_multi_index(cells.T, grid.shape)
    assert len(np.unique(flat)) == budget
    assert np.array_equal(values, grid[tuple(cells.T)])
    assert np.array_equal(values, resample(source, samples.index_side)[tuple(indices.T)])
    if strategy == Strategy.BAND_SUBSET:
        assert count == int(budget * recipe.subset_share)
        assert np.isin(flat[:count], np.ravel_multi_index(rows.T, grid.shape)).all()
        assert (np.diff(flat[:count]) > 0).all()
    else:
        assert np.array_equal(cells[:count], rows)
    return strategy


def check_in_any_order(grid, indices, values):
    """Assert that `indices` and `values` are the paper's samples of `grid`, in any row order."""
    required = select_structured_rows(grid, Recipe())[1]
    drawn = np.zeros_like(grid)
    drawn[tuple(indices.T)] = True
    assert drawn.sum() == len(indices)
    assert drawn[tuple(required.T)].all()
    assert np.array_equal(grid[tuple(indices.T)], values)


solidify_flood = ndimage.binary_fill_holes


def solidify_two_level(grid):
    even = np.pad(grid, [(0, length % 2) for length in grid.shape])
    x, y, z = (length // 2 for length in even.shape)
    coarse = solidify_flood(even.reshape(x, 2, y, 2, z, 2).any((1, 3, 5)))
    interior = np.kron(ndimage.binary_erosion(coarse, np.ones((3, 3, 3))), np.ones((2, 2, 2), bool))
    return solidify_flood(grid | interior[tuple(map(slice, grid.shape))])


def solidify_sealed(grid, gap):
    cube, margin = np.ones((gap + 1,) * 3, bool), 2 * gap + 2
    filled = solidify_flood(ndimage.binary_dilation(np.pad(grid, margin), cube))
    return grid | ndimage.binary_erosion(filled, cube)[(slice(margin, -margin),) * 3]


def solidify_carve(grid):
    solid = grid.copy()
    for x, y, z in np.ndindex(grid.shape):
        y = grid.shape[1] - 1 - y
        if y + 1 < grid.shape[1] and solid[x, y + 1, z]:
            rays = grid[:x, y, z], grid[x + 1 :, y, z], grid[x, y, :z], grid[x, y, z + 1 :]
            solid[x, y, z] |= all(ray.any() for ray in rays)
    return solid


def has_triangle_box_overlap(triangle, low, high):
    """Clip `triangle` to the box [low, high] in exact arithmetic; return whether any remains."""
    polygon = [[Fraction(int(c)) for c in corner] for corner in triangle]
    for axis in range(3):
        for sign, bound in ((1, int(low[axis])), (-1, int(high[axis]))):
            clipped = []
            for a, b in zip(polygon, polygon[1:] + polygon[:1], strict=True):
                distance_a, distance_b = sign * (a[axis] - bound), sign * (b[axis] - bound)
                if distance_a >= 0:
                    clipped.append(a)
                if distance_a * distance_b < 0:
                    fraction = distance_a / (distance_a - distance_b)
                    clipped.append([p + fraction * (q - p) for p, q in zip(a, b, strict=True)])
            polygon = clipped
    return bool(polygon)


def rasterize_triangles(triangles, resolution, subvoxel_resolution):
    """Find the voxels that integer `triangles` (N, 3, 3) overlap, by recursive box bisection."""
    grid = np.zeros((resolution,) * 3, bool)

    def visit_box(triangle, low, high):
        if has_triangle_box_overlap(
            triangle, low * subvoxel_resolution, high * subvoxel_resolution
        ):
            axis = np.argmax(high - low)
            if high[axis] - low[axis] == 1:
                grid[tuple(low)] = True
                return
            is_split_axis, middle = np.arange(3) == axis, (low + high) // 2
            visit_box(triangle, low, np.where(is_split_axis, middle, high))
            visit_box(triangle, np.where(is_split_axis, middle, low), high)

    for triangle in triangles:
        visit_box(triangle, np.zeros(3, int), np.full(3, resolution))
    return grid


def compute_area_and_volume(vertices, faces):
    """The volume is signed: positive if the mesh is closed and its normals point outward."""
    a, b, c = np.moveaxis(np.asarray(vertices)[faces], 1, 0)
    normals = np.cross(b - a, c - a)
    return np.linalg.norm(normals, axis=1).sum() / 2, (normals * a).sum() / 6
