"""Distances to awkward solids, whose true values are known."""

import jax
import numpy as np
import pytest
import trimesh
from scipy import ndimage
from scipy.spatial.transform import Rotation

import jaxvox
from jaxvox.meshes import clipping, line_index
from tests.conftest import DATA
from tests.fields.test_distance import CUBE, HALF_EXTENTS, KEY, ROTATION, compute_box_sdf
from tests.meshes.test_interior import concatenate_meshes, create_bowl, flip_mesh, remove_faces

pytestmark = pytest.mark.slow
VOXEL_SIZE = 1 / 256
BOX = trimesh.creation.box(2 * HALF_EXTENTS)
POINTS = np.random.default_rng(0).uniform(-0.4, 0.4, (20_000, 3)).astype(np.float32)


def sample_in_cube(mesh, num_points=100):
    return jaxvox.sample_mesh(KEY, mesh.vertices, mesh.faces, num_points, frame=CUBE)


def compute_distances(mesh, points=POINTS):
    return np.asarray(jaxvox.signed_distance(sample_in_cube(mesh), points))


@pytest.mark.parametrize(
    "rotation_seed", [None, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]
)
@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("slot_with_open_part", (0, 0, 0.032), 0.007),
        ("oblique_slot", (0.02174, -0.0087, 0.02325), 0.008),
        ("narrow_neck", (0, 0, 0.5), 0.3966),
        ("buried_faces", (-0.1582, 0.2961, 0.6165), -0.0293),
        ("small_part", (1.25, 0, 0), 0.0495),
        ("thin_part", (0.00132, -0.00053, 0.00141), 0.0010),
        ("sharp_edge", (1.1552, 0.2572, -0.1443), 0.0070),
    ],
)
def test_distance_in_source_units_matches_construction(name, point, expected, rotation_seed):
    vertices, faces = jaxvox.read_mesh(DATA / f"solids/{name}.obj")
    if rotation_seed:
        rotation = Rotation.random(rng=rotation_seed)
        vertices, point = rotation.apply(np.array(vertices)), rotation.apply(point)
    centre, scale = (vertices.min(0) + vertices.max(0)) / 2, np.linalg.norm(np.ptp(vertices, 0))
    surface = jaxvox.sample_mesh(KEY, vertices, faces, 100)
    actual = float(jaxvox.signed_distance(surface, (point - centre) / scale)) * scale
    # The points and the expected values are rounded to four decimals.
    assert abs(actual - expected) < (scale * VOXEL_SIZE / 2 if name == "buried_faces" else 1e-4)


def test_flask_with_narrow_neck_is_empty_unless_sealed(tmp_path):
    path, recipe = DATA / "solids/narrow_neck.obj", jaxvox.Recipe({256: 100})
    for solidify, expected in ((None, False), ("sealed", True)):
        output = tmp_path / str(solidify)
        jaxvox.precompute(path, output, recipe=recipe, grids_only=True, solidify=solidify)
        dataset = jaxvox.Dataset(output)
        point = np.linalg.solve(dataset.transform(0), [0, 0, 0.5, 1])[:3]
        assert jaxvox.unpack(dataset.grid(0))[*((point + 0.5) * 256).astype(int)] == expected


@pytest.mark.parametrize("angle", [3, 30, 170])
def test_signs_near_sharp_edge_and_corner_are_exact(angle):
    half_width = 0.3 * np.tan(np.radians(min(angle, 90) / 2))
    depth = half_width / np.tan(np.radians(angle / 2))
    outline = [[0, 0], [-depth, half_width], [-depth, -half_width]]
    wedge = trimesh.Trimesh([[*xy, z] for xy in outline for z in (-0.2, 0.2)]).convex_hull
    points = np.random.default_rng(0).normal(0, 5e-4, (20_000, 3)) + np.array([0, 0, 0.2])
    points[::2, 2] -= 0.1
    heights = points @ wedge.face_normals.T - (wedge.triangles_center * wedge.face_normals).sum(1)
    rotated = trimesh.Trimesh(ROTATION.apply(np.array(wedge.vertices)), wedge.faces)
    actual, height = compute_distances(rotated, ROTATION.apply(points)), heights.max(1)
    assert np.array_equal((actual < 0)[abs(height) > 1e-6], (height < 0)[abs(height) > 1e-6])
    assert abs(actual - height)[height < 0].max() < 1e-6  # Inside a convex solid, they are equal.


def test_distances_depend_on_neither_key_nor_point_count():
    bowl = create_bowl(0.3)
    other = jaxvox.sample_mesh(jax.random.key(5), bowl.vertices, bowl.faces, 7, frame=CUBE)
    assert np.array_equal(jaxvox.signed_distance(other, POINTS), compute_distances(bowl))


def test_distances_do_not_depend_on_other_queries():
    surface, points = sample_in_cube(create_bowl(0.3)), np.resize(POINTS, (140_000, 3))
    expected = jaxvox.signed_distance(surface, POINTS)
    assert np.array_equal(jaxvox.signed_distance(surface, points)[: len(POINTS)], expected)


def test_constant_arguments_under_jit_give_same_distances():
    surface = jax.device_put(sample_in_cube(BOX))
    points = jax.device_put(np.resize(POINTS, (140_000, 3)))
    actual = jax.jit(lambda: jaxvox.signed_distance(surface, points))()
    assert np.array_equal(actual, jaxvox.signed_distance(surface, points))


def test_isolated_triangle_changes_only_nearby_distances():
    triangle = trimesh.Trimesh(0.45 + 0.02 * np.eye(3), [[0, 1, 2]])
    actual, expected = compute_distances(concatenate_meshes(BOX, triangle)), compute_box_sdf(POINTS)
    is_far = np.linalg.norm(POINTS - 0.45, axis=1) > expected + 0.03
    assert abs(actual - expected)[is_far].max() < 1e-6


def test_nested_part_and_cavity_wall_add_no_surface():
    inner = BOX.copy().apply_scale(0.5)
    for mesh in (concatenate_meshes(BOX, inner), concatenate_meshes(BOX, flip_mesh(inner))):
        assert abs(compute_distances(mesh) - compute_box_sdf(POINTS)).max() < 1e-6


def create_box(low, high):
    return trimesh.creation.box(bounds=[low, high])


def create_bottle():
    """Its neck is narrower than a voxel."""
    outer = [[0, -0.3], [0.3, -0.3], [0.3, 0.2], [0.05, 0.2], [0.05, 0.3]]
    inner = [[0.001, 0.3], [0.001, 0.15], [0.25, 0.15], [0.25, -0.25], [0, -0.25]]
    return trimesh.creation.revolve(outer + inner, sections=16)


@pytest.mark.parametrize("variant", ["closed", "open", "double-sided", "flipped", "apart"])
def test_parts_that_share_a_face_stay_unsealed(variant):
    bottle = create_bottle()
    base = bottle.triangles[bottle.triangles[..., 2].max(1).argmin()]
    foot = trimesh.Trimesh([*base, base.mean(0) - np.array([0, 0, 0.05])]).convex_hull
    if variant == "open":
        foot = remove_faces(foot, foot.face_normals[:, 2] > 0.99)
    if variant == "apart":
        foot.apply_translation([0, 0, -0.05])
    mesh = concatenate_meshes(bottle, flip_mesh(foot) if variant == "flipped" else foot)
    if variant == "double-sided":
        mesh = concatenate_meshes(mesh, flip_mesh(mesh))
    surface = sample_in_cube(mesh)
    actual = jaxvox.signed_distance(surface, POINTS * np.float32([0.1, 0.1, 0]))
    assert abs(actual - 0.15).max() < 1e-3  # The nearest point is on the neck's rim, or beside it.
    assert not np.asarray(surface.grid)[128, 128, 128]


def test_blocks_that_share_edges_and_faces_have_exact_signs():
    is_solid = np.random.default_rng(0).random((4, 4, 4)) < 0.5
    blocks = (create_box(i / 8 - 0.25, i / 8 - 0.125) for i in np.argwhere(is_solid))
    mesh = concatenate_meshes(*blocks)
    rotated = trimesh.Trimesh(ROTATION.apply(np.array(mesh.vertices)), mesh.faces, process=False)
    points = POINTS * 0.62
    actual = compute_distances(rotated, ROTATION.apply(points))
    expected = ndimage.binary_fill_holes(is_solid)[*((points + 0.25) * 8).astype(int).T]
    assert np.array_equal(actual < 0, expected)


@pytest.mark.parametrize(("lid_gap", "expected"), [(-0.01, -0.25), (0, -0.25), (0.001, 0.19)])
def test_cavity_of_several_parts_is_filled_only_if_closed(lid_gap, expected):
    a, b = 0.25, 0.19
    mesh = concatenate_meshes(
        create_box([-a, -a, b + lid_gap], [a, a, a]),
        create_box([-a, -a, -a], [a, a, -b]),
        *(create_box([x, -a, -b], [x + a - b, a, b]) for x in (-a, b)),
        *(create_box([-b, y, -b], [b, y + a - b, b]) for y in (-a, b)),
    )
    surface = sample_in_cube(mesh)
    assert np.isclose(jaxvox.signed_distance(surface, 0 * POINTS)[0], expected, atol=1e-6)
    assert np.asarray(surface.grid)[128, 128, 128] == (expected < 0)


@pytest.mark.parametrize("is_plugged", [False, True])
def test_narrow_channel_through_thick_wall_keeps_cavity_empty_unless_closed(is_plugged):
    plug = create_box([-0.02, -0.02, 0.21], [0.02, 0.02, 0.27])
    mesh = concatenate_meshes(
        create_bottle(), plug.apply_translation([0.1 * (not is_plugged), 0, 0])
    )
    vertices = ROTATION.apply(np.array(mesh.vertices))
    solid = jaxvox.voxelize(vertices, mesh.faces, frame=CUBE, solid=True)
    assert solid[128, 128, 128] == is_plugged


def test_open_faces_on_boundary_of_frame_bound_a_volume():
    cube = create_box([-0.5] * 3, [0.5] * 3)
    points = np.resize([*0.497 * np.eye(3), [-0.497, 0, 0], [0.501, 0, 0]], POINTS.shape)
    actual = compute_distances(remove_faces(cube, cube.face_normals[:, 2] < 0), points)
    assert np.allclose(actual[:5], [-0.003] * 4 + [0.001], atol=1e-6)


def test_small_buried_part_is_found_in_any_face_order(monkeypatch):
    monkeypatch.setattr(clipping, "_QUICK_TEST_SAMPLES", 2)
    mesh = concatenate_meshes(BOX, BOX.copy().apply_scale(0.01))
    mesh = trimesh.Trimesh(
        mesh.vertices, np.roll(mesh.faces, 1, 0)[np.r_[1, 0, 2:24]], process=False
    )
    assert abs(compute_distances(mesh) - compute_box_sdf(POINTS)).max() < 1e-6


@pytest.mark.parametrize("has_sliver", [True, False])
def test_sharp_edge_with_t_junction_has_exact_signs(has_sliver):
    vertices = np.array([[0, 0, -0.25], [0, 0, 0.25], [0.3, -0.03, 0], [0.3, 0.03, 0], [0, 0, 0]])
    faces = [[0, 2, 4], [4, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3], [0, 4, 1]][: 5 + has_sliver]
    mesh = trimesh.Trimesh(vertices + 0.002, faces, process=False)
    points = POINTS * np.float32([0.01, 0.01, 0.5])
    is_outside = abs(points[:, 1]) > 0.1 * points[:, 0] + 1e-6
    assert (compute_distances(mesh, points + 0.002)[is_outside] > 0).all()


def test_cracks_from_rounding_keep_signs_outside_edges():
    soup = BOX.triangles.reshape(-1, 3) + np.random.default_rng(1).normal(0, 1e-5, (36, 3))
    points = POINTS * np.float32([0.01, 0.01, 0.7]) + np.float32([0.1, 0.2, 0])
    mesh = trimesh.Trimesh(soup, np.arange(36).reshape(-1, 3), process=False)
    assert (abs(compute_distances(mesh, points) - compute_box_sdf(points)) > 1e-4).mean() < 0.001


@pytest.mark.parametrize(
    ("exceeded_limit", "max_error"),
    [
        (None, 1e-6),
        ("rasterize._MAX_LISTED_COLUMNS", VOXEL_SIZE / 10),
        ("intersections._MAX_SEGMENT_TESTS", VOXEL_SIZE / 10),
    ],
)
def test_union_of_overlapping_parts_has_exact_exterior_and_signs(
    exceeded_limit, max_error, monkeypatch
):
    if exceeded_limit:
        monkeypatch.setattr(f"jaxvox.meshes.{exceeded_limit}", 1)
    other = trimesh.Trimesh(ROTATION.apply(np.array(BOX.vertices)) + 0.05, BOX.faces)
    surface = sample_in_cube(concatenate_meshes(BOX, other), len(POINTS))

    def compute_union_sdf(points):
        moved = ROTATION.inv().apply(points - 0.05)
        return np.minimum(compute_box_sdf(points), compute_box_sdf(moved))

    actual, expected = (
        np.asarray(jaxvox.signed_distance(surface, POINTS)),
        compute_union_sdf(POINTS),
    )
    assert np.array_equal(actual < 0, expected < 0)
    assert abs(actual - expected)[expected > 0].max() < max_error
    assert (actual < expected + max_error).all()  # The union is deeper than either part.
    if not exceeded_limit:
        assert abs(compute_union_sdf(surface.points)).max() < max_error


def test_press_fit_has_solid_on_both_sides_of_its_hairline_gaps():
    """The facets of the shaft and of the hole cross each other at shallow angles."""
    shaft = trimesh.creation.cylinder(0.02, 0.5, sections=16)
    hub = trimesh.creation.annulus(0.02, 0.07, 0.3, sections=24)
    hub.apply_transform(trimesh.transformations.rotation_matrix(0.07, [0, 0, 1]))
    mesh = concatenate_meshes(shaft, hub)
    mesh = trimesh.Trimesh(ROTATION.apply(np.array(mesh.vertices)), mesh.faces, process=False)
    offsets, angles, heights = POINTS.T / 0.4
    radii, angles = 0.02 + VOXEL_SIZE * offsets, np.pi * angles
    points = np.c_[radii * np.cos(angles), radii * np.sin(angles), 0.14 * heights]

    def compute_polygon_radii(side_count, rotation):
        half_angle = np.pi / side_count
        phases = (angles - rotation) % (2 * half_angle) - half_angle
        return 0.02 * np.cos(half_angle) / np.cos(phases)

    gaps = np.minimum(radii - compute_polygon_radii(16, 0), compute_polygon_radii(24, 0.07) - radii)
    is_inside, is_clear = compute_distances(mesh, ROTATION.apply(points)) < 0, abs(gaps) > 1e-5
    assert (gaps > 1e-5).sum() > 100
    assert np.array_equal(is_inside[is_clear], gaps[is_clear] < 0)


def test_inverted_region_of_self_intersecting_part_keeps_its_surface():
    # Mirroring one end of a box twists it into two wedges, which meet at x = 0.05.
    vertices = np.array(BOX.vertices)
    vertices[vertices[:, 0] > 0, 1] *= -1 / 3
    actual = compute_distances(trimesh.Trimesh(vertices, BOX.faces), [[0.09, 0, 0], [0.2, 0, 0]])
    assert np.allclose(actual, [-0.01, 0.1], atol=1e-6)


def test_sheet_on_thin_plate_leaves_plate_interior_negative():
    plate = trimesh.creation.box((0.6, 0.6, VOXEL_SIZE))
    corners = [[0, -0.2, 0], [0, 0.2, 0], [0, 0.2, 0.2], [0, -0.2, 0.2]]
    fin = trimesh.Trimesh(np.add(corners, [0, 0, VOXEL_SIZE / 2]), [[0, 1, 2], [0, 2, 3]])
    points = POINTS * np.float32([5 * VOXEL_SIZE, 0.4, 1.2 * VOXEL_SIZE])
    assert compute_distances(concatenate_meshes(plate, fin), points).max() < 0


def test_open_mesh_has_continuous_field_and_points_on_its_zero_set():
    surface = sample_in_cube(create_bowl(0.3), len(POINTS))
    assert abs(jaxvox.signed_distance(surface, surface.points)).max() < VOXEL_SIZE / 20
    offsets = np.random.default_rng(0).normal(0, VOXEL_SIZE, (2, *POINTS.shape))
    points = surface.points + offsets[0]
    steps = offsets[1] / np.linalg.norm(offsets[1], axis=1, keepdims=True) * VOXEL_SIZE / 4
    before, after = (
        np.asarray(jaxvox.signed_distance(surface, p)) for p in (points, points + steps)
    )
    assert (abs(before - after) > VOXEL_SIZE / 2).mean() < 0.001


def rotate_mesh(mesh, seed):
    """Seed 0 keeps the faces aligned with the grid."""
    rotation = Rotation.random(rng=seed) if seed else Rotation.identity()
    return trimesh.Trimesh(rotation.apply(np.array(mesh.vertices)), mesh.faces), rotation


@pytest.mark.parametrize(("angle", "seed"), [(90, 1), (90, 2), (70, 0), (70, 1), (70, 2), (50, 0)])
def test_crease_of_open_mesh_matches_watertight_one(angle, seed):
    """A prism has a notch along the z axis. The open copy lacks one face, far from it."""
    mouth = 0.1 * np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])
    outline = np.array(
        [[0, 0], [0, 0.1], [-0.2, 0.1], [-0.2, -0.2], [0.3, -0.2], [0.3, 0.1], mouth]
    )
    fan = [[0, index, index + 1] for index in range(1, len(outline) - 1)]
    mesh, rotation = rotate_mesh(trimesh.creation.extrude_triangulation(outline, fan, 0.2), seed)
    mesh = mesh.subdivide(iterations=3).apply_translation([0.001] * 3)
    radii = np.linalg.norm(mesh.triangles_center, axis=1)
    opened = remove_faces(mesh, np.arange(len(radii)) == radii.argmax())
    points = rotation.apply(POINTS * [0.01, 0.01, 0.2] + [0, 0, 0.1]) + 0.001
    assert abs(compute_distances(opened, points) - compute_distances(mesh, points)).max() < 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_no_point_on_inward_rim_beside_cap_is_outside(seed):
    rim = np.array([0.2, 0.1]) - VOXEL_SIZE / 2
    cup = trimesh.creation.revolve([[0, -0.2], [0.2, -0.2], [0.2, 0.1], rim], sections=8)
    cup, _ = rotate_mesh(cup, seed)
    is_rim = cup.area_faces < 0.002
    points, _ = trimesh.sample.sample_surface(cup, len(POINTS), face_weight=is_rim, seed=0)
    assert compute_distances(cup, points).max() < 1e-6


def test_degenerate_sliver_and_duplicate_triangles_preserve_distances():
    a, b = BOX.vertices[BOX.faces[0, :2]]
    vertices = np.r_[BOX.vertices, [(a + b) / 2, (a + b) / 2 + 1e-9]]
    first, second = BOX.faces[0, :2]
    extra = [[0, 0, 0], [0, 1, 1], [first, 8, second], [first, 9, second]]
    mesh = trimesh.Trimesh(vertices, np.r_[np.tile(BOX.faces, (5000, 1)), extra], process=False)
    assert abs(compute_distances(mesh) - compute_box_sdf(POINTS)).max() < 1e-6


def test_too_many_overlapping_triangles_are_rejected(monkeypatch):
    monkeypatch.setattr(line_index, "MAX_LINE_TESTS", 10**6)
    layers = 0.3 * np.eye(3) + np.random.default_rng(0).normal(0, 1e-3, (300, 3, 3))
    with pytest.raises(jaxvox.UsageError, match="so many overlapping triangles"):
        sample_in_cube(trimesh.Trimesh(layers.reshape(-1, 3), np.arange(900).reshape(-1, 3)))


def test_sphere_centre_and_extreme_points_have_expected_distances():
    sphere, points = trimesh.creation.icosphere(3, 0.3), np.zeros_like(POINTS)
    points[:4] = [[np.nan, 0, 0], [0, np.inf, 0], [1e6, 0, 0], [0, 0, -1e18]]
    actual = compute_distances(sphere, points)
    assert np.isnan(actual[:2]).all()
    assert np.allclose(actual[2:4], [1e6, 1e18])
    inradius = (sphere.triangles_center * sphere.face_normals).sum(1).min()
    assert abs(actual[4:] + inradius).max() < 1e-6


def test_stacked_distances_match_per_surface_distances():
    grid = jaxvox.voxelize(BOX.vertices, BOX.faces, 64, frame=CUBE, solid=True)
    surfaces = [
        jaxvox.sample_surface(KEY, grid, 100),
        *(
            jaxvox.sample_mesh(KEY, mesh.vertices, mesh.faces, 100, resolution=64, frame=CUBE)
            for mesh in (BOX, create_bowl(0.3))
        ),
    ]
    query = jax.jit(jax.vmap(jaxvox.signed_distance, (0, None)))
    actual = query(jaxvox.stack_surfaces(surfaces), POINTS)
    expected = [jaxvox.signed_distance(surface, POINTS) for surface in surfaces]
    assert np.allclose(actual, expected, rtol=0, atol=1e-6)
    with pytest.raises(jaxvox.UsageError, match=r"same \(number of points, resolution\)"):
        jaxvox.stack_surfaces([surfaces[1], sample_in_cube(BOX)])


def test_accelerator_implementation_is_exact(as_accelerator):
    assert abs(compute_distances(BOX) - compute_box_sdf(POINTS)).max() < 1e-6
