"""The triangles of a glTF scene in world space, in the pose before any animation."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError, import_extra
from jaxvox.formats.content import Content
from jaxvox.formats.faceless import create_point_cloud_error, create_wireframe_error
from jaxvox.formats.gltf.document import MESHOPT_EXTENSIONS, Document, Json
from jaxvox.meshes.mesh import EMPTY_MESH, Mesh, check_indices, check_triangle_count
from jaxvox.meshes.polygons import triangulate_strips

type Floats = NDArray[Any]

_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_DRACO, _INSTANCING = "KHR_draco_mesh_compression", "EXT_mesh_gpu_instancing"
_VISIBILITY = "KHR_node_visibility"
_TRS_TYPES = {"TRANSLATION": "VEC3", "ROTATION": "VEC4", "SCALE": "VEC3"}
_QUANTIZATION, _RESTART = "KHR_mesh_quantization", "EXT_mesh_primitive_restart"
_SUPPORTED = {_DRACO, _INSTANCING, _VISIBILITY, _QUANTIZATION, _RESTART, *MESHOPT_EXTENSIONS}
_NON_GEOMETRIC = re.compile(r"[A-Z0-9]+_(materials|texture|technique|lights|packing|xmp|animation)")


class _Primitive(NamedTuple):
    """A primitive's (F, 3) triangles, which index only the vertices that they use."""

    faces: NDArray[Any]
    rows: NDArray[Any]  # (V,) indices of those vertices in the accessors.
    read_attribute: Callable[[str, str], Floats]  # (name, type) -> (V, width) values.


def read_gltf(content: Content) -> Mesh:
    document = Document(content)
    required = set(document.tree.get("extensionsRequired", ())) - _SUPPORTED
    if unknown := sorted(name for name in required if not _NON_GEOMETRIC.match(name)):
        raise ReadError(f"unsupported extensions: {', '.join(unknown)}. Export without them.")
    if not document.tree.get("nodes"):
        document.tree["nodes"] = [{"mesh": n} for n in range(len(document.tree.get("meshes", ())))]

    with np.errstate(all="ignore"):  # Non-finite vertices are rejected later.
        visible = [
            (index, primitive)
            for index in _iterate_visible_nodes(document)
            for primitive in _get_mesh(document, index).get("primitives", ())
            if "POSITION" in primitive["attributes"]
        ]
        primitives = [pair for pair in visible if pair[1].get("mode", _TRIANGLES) >= _TRIANGLES]
        triangle_count = sum(_count_triangles(document, *pair) for pair in primitives)
        check_triangle_count(triangle_count)
        world = _compute_world_matrices(document)
        if not primitives and document.tree.get("meshes"):
            raise _diagnose_missing_faces(document, [primitive for _, primitive in visible])
        parts = [EMPTY_MESH, *(_transform_primitive(document, world, *pair) for pair in primitives)]
    starts = itertools.accumulate((len(part.vertices) for part in parts), initial=0)
    faces = [part.faces + start for part, start in zip(parts, starts, strict=False)]
    return Mesh(np.concatenate([part.vertices for part in parts]), np.concatenate(faces))


def _diagnose_missing_faces(document: Document, primitives: list[Json]) -> ReadError:
    """Describe a scene whose visible `primitives` include no triangles."""
    if not primitives:
        return ReadError("the file has no faces: its default scene has no visible mesh")
    if any(primitive["mode"] != _POINTS for primitive in primitives):
        return create_wireframe_error()
    indices = (item.get("indices", item["attributes"]["POSITION"]) for item in primitives)
    counts = (document.get_item("accessors", index)["count"] for index in indices)
    return create_point_cloud_error(sum(counts))


def _get_extension(item: Json, name: str) -> Any:
    return item.get("extensions", {}).get(name, {})


def _get_mesh(document: Document, index: int) -> Json:
    node = document.get_item("nodes", index)
    return document.get_item("meshes", node["mesh"]) if "mesh" in node else {}


def _find_roots(document: Document) -> list[int]:
    nodes = document.tree["nodes"]
    children = {child for node in nodes for child in node.get("children", ())}
    return [index for index in range(len(nodes)) if index not in children]


def _compute_world_matrices(document: Document) -> dict[int, Floats]:
    """Return the (4, 4) local-to-world matrix of each node, by node index."""
    world, stack = {}, [(root, np.eye(4)) for root in _find_roots(document)]
    while stack:
        index, parent = stack.pop()
        if index in world:
            raise ReadError(f"nodes[{index}] has two parents, which glTF forbids")
        node = document.get_item("nodes", index)
        if "matrix" in node:
            local = np.array(node["matrix"], float).reshape(4, 4).T
        else:
            local = _compose_trs({name.upper(): value for name, value in node.items()})
        world[index] = parent @ local
        stack += [(child, world[index]) for child in node.get("children", ())]
    if len(world) < len(document.tree["nodes"]):
        raise ReadError("the nodes form a cycle, which glTF forbids")
    return world


def _compose_trs(parts: Json) -> Floats:
    """Compose (..., 4, 4) matrices from scales, rotation quaternions and translations."""
    scale = np.asarray(parts.get("SCALE", (1, 1, 1)), float)
    quaternion = np.asarray(parts.get("ROTATION", (0, 0, 0, 1)), float)
    translation = np.asarray(parts.get("TRANSLATION", (0, 0, 0)), float)
    length = np.linalg.norm(quaternion, axis=-1, keepdims=True)
    x, y, z, w = np.moveaxis(quaternion / np.where(length > 0, length, 1), -1, 0)
    skew = np.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x], -1).reshape(*x.shape, 3, 3)
    rotation = np.eye(3) + 2 * (w[..., None, None] * skew + skew @ skew)
    batch_shape = np.broadcast_shapes(scale.shape[:-1], x.shape, translation.shape[:-1])
    matrices = np.zeros((*batch_shape, 4, 4))
    matrices[..., :3, :3] = rotation * scale[..., None, :]
    matrices[..., :3, 3], matrices[..., 3, 3] = translation, 1
    return matrices


def _iterate_visible_nodes(document: Document) -> Iterator[int]:
    """Yield the visible nodes of the default scene, else of the first, else of the whole file."""
    if document.tree.get("scenes"):
        roots = document.get_item("scenes", document.tree.get("scene", 0)).get("nodes", [])
    else:
        roots = _find_roots(document)
    seen, stack = set(), roots[::-1]
    while stack:
        node = document.get_item("nodes", index := stack.pop())
        if index not in seen and _get_extension(node, _VISIBILITY).get("visible", True):
            seen.add(index)
            stack += node.get("children", [])[::-1]
            yield index


def _get_instance_accessors(node: Json) -> dict[str, int]:
    """Return the accessor indices of a node's per-instance transforms, by attribute name."""
    attributes = _get_extension(node, _INSTANCING).get("attributes", {})
    return {name: attributes[name] for name in attributes.keys() & _TRS_TYPES.keys()}


def _count_triangles(document: Document, index: int, primitive: Json) -> int:
    """Count from the JSON alone, so that an oversized file is rejected before any allocation."""
    corner_count = document.get_count(primitive.get("indices", primitive["attributes"]["POSITION"]))
    accessors = _get_instance_accessors(document.get_item("nodes", index))
    instance_count = max(map(document.get_count, accessors.values()), default=1)
    is_list = primitive.get("mode", _TRIANGLES) == _TRIANGLES
    return instance_count * max(1, corner_count // 3 if is_list else corner_count - 2)


def _transform_primitive(
    document: Document, world: dict[int, Floats], index: int, primitive: Json
) -> Mesh:
    """Apply morph targets, then the skin or the transform of node `index`, for each instance."""
    node = document.get_item("nodes", index)
    decode = _decompress_primitive if _get_extension(primitive, _DRACO) else _read_primitive
    part = decode(document, primitive)
    points = part.read_attribute("POSITION", "VEC3").astype(float)
    weights = node.get("weights") or _get_mesh(document, index).get("weights", ())
    for weight, target in zip(weights, primitive.get("targets", ()), strict=False):
        if weight and "POSITION" in target:
            displacements = document.read_accessor(target["POSITION"], "VEC3", part.rows)
            points += weight * displacements.astype(float)

    matrices = world[index][None, None]  # (instances, 1 or V, 4, 4)
    if "skin" in node and "JOINTS_0" in primitive["attributes"]:
        skin = document.get_item("skins", node["skin"])
        matrices = _blend_joint_matrices(document, world, skin, primitive, part)[None]
    if accessors := _get_instance_accessors(node):
        if "skin" in node:
            raise ReadError(f"{_INSTANCING} on a skinned node is unsupported")
        trs = {name: document.read_accessor(i, _TRS_TYPES[name]) for name, i in accessors.items()}
        matrices = matrices @ _compose_trs(trs)[:, None]
    vertices = np.einsum("...ij,...j->...i", matrices[..., :3, :3], points) + matrices[..., :3, 3]

    # glTF reverses the winding order where the determinant is negative.
    is_mirrored = np.broadcast_to(np.linalg.det(matrices[..., :3, :3]) < 0, vertices.shape[:2])
    faces = np.where(is_mirrored[:, part.faces[:, :1]], part.faces[:, ::-1], part.faces)
    faces += len(points) * np.arange(len(vertices))[:, None, None]
    # Animations hide a part by scaling it to zero. It must not enlarge the bounding box.
    is_visible = np.broadcast_to(matrices[..., :3, :3].any((-2, -1)), vertices.shape[:2])
    return Mesh(vertices.reshape(-1, 3), faces[is_visible.ravel()[faces].any(2)])


def _blend_joint_matrices(
    document: Document, world: dict[int, Floats], skin: Json, primitive: Json, part: _Primitive
) -> Floats:
    """Return (V, 4, 4) linear blend skinning matrices. The node's own transform is ignored."""
    joints = np.stack([world[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        accessor = skin["inverseBindMatrices"]
        inverses = document.read_accessor(accessor, "MAT4", np.arange(len(joints)))
        joints = joints @ inverses.reshape(-1, 4, 4).transpose(0, 2, 1)
    blend = np.zeros((len(part.rows), 4, 4))
    for name in filter(re.compile(r"JOINTS_\d+").fullmatch, primitive["attributes"]):
        weights = part.read_attribute(name.replace("JOINTS", "WEIGHTS"), "VEC4")
        for joint, weight in zip(part.read_attribute(name, "VEC4").T, weights.T, strict=True):
            blend += weight[:, None, None] * joints[np.where(weight != 0, joint, 0).astype(int)]
    if not (weight_sum := blend[:, 3:, 3:]).all():
        raise ReadError("a skinned vertex has no weights, which glTF forbids")
    return blend / weight_sum


def _read_primitive(document: Document, primitive: Json) -> _Primitive:
    positions, mode = primitive["attributes"]["POSITION"], primitive.get("mode", _TRIANGLES)
    count, source = document.get_count(positions), document.get_item("accessors", positions)
    if "bufferView" not in source and "sparse" not in source:
        raise ReadError(f"accessors[{positions}] has no data")
    if "indices" in primitive:
        stored = document.read_accessor(primitive["indices"], "SCALAR")[:, 0]
        corners = stored.astype(np.int64)
        if mode != _TRIANGLES and (restart := np.iinfo(stored.dtype).max) >= count:
            corners[stored == restart] = -1
    else:
        corners = np.arange(count)
    is_corner = corners != -1
    check_indices(corners[is_corner], count)
    rows = np.arange(min(count, len(corners)))
    if count > len(corners):  # Many primitives may share one large vertex buffer.
        rows, corners[is_corner] = np.unique(corners[is_corner], return_inverse=True)

    def read_attribute(name: str, type: str) -> Floats:
        return document.read_accessor(primitive["attributes"][name], type, rows)

    if mode == _TRIANGLES and is_corner.all():
        faces = corners[: len(corners) // 3 * 3].reshape(-1, 3)
    elif mode == _STRIP:
        faces = triangulate_strips(read_attribute("POSITION", "VEC3"), corners)
    elif mode == _FAN:
        centers = np.maximum.accumulate(np.where(is_corner, 0, np.arange(len(corners)) + 1))[:-1]
        offsets = np.flatnonzero((np.arange(len(centers)) > centers) & is_corner[1:])
        faces = corners[np.stack([offsets, offsets + 1, centers[offsets]], 1)]
    else:
        raise ReadError(f"a primitive has an invalid mode ({mode}) or index")
    return _Primitive(faces, rows, read_attribute)


def _decompress_primitive(document: Document, primitive: Json) -> _Primitive:
    draco, source = import_extra("DracoPy", "mesh"), _get_extension(primitive, _DRACO)
    try:
        mesh = draco.decode(bytes(document.get_buffer_view(source["bufferView"])))
        faces = np.asarray(mesh.faces, np.int64).reshape(-1, 3)
    except (draco.FileTypeException, AttributeError) as error:
        raise ReadError(f"the {_DRACO} data is corrupt") from error
    check_indices(faces, len(mesh.points))
    rows, corners = np.unique(faces, return_inverse=True)

    def read_attribute(name: str, type: str) -> Floats:
        accessor = primitive["attributes"][name]
        if name not in source["attributes"]:
            return document.read_accessor(accessor, type, rows)
        values = mesh.get_attribute_by_unique_id(source["attributes"][name])["data"]
        return document.normalize_values(accessor, values[rows])

    return _Primitive(corners.reshape(-1, 3), rows, read_attribute)
