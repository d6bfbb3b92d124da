"""Read a file of any supported format, raising `ReadError` for any invalid content."""

import contextlib
import errno
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from jaxvox.errors import ReadError, UsageError
from jaxvox.filesystem import to_local_path
from jaxvox.formats import hsp, matlab, registry
from jaxvox.formats.arrays import LazyArray, ShapeArray, has_external_data
from jaxvox.formats.content import Content, read_bytes, read_linked_files
from jaxvox.formats.hdf5 import LOCKED
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.grids.voxels import unpack
from jaxvox.meshes.mesh import Mesh, validate_mesh
from jaxvox.options import ReadOptions, StrPath
from jaxvox.runtime import memory
from jaxvox.validation import validate_int

Kind = Literal["voxels", "hsp", "mesh"]


def describe_dangling_link(link: Path) -> str:
    return f"the path is a link to {link.readlink()}, which is missing"


@contextlib.contextmanager
def guard_file_read(path: Path) -> Iterator[None]:
    """Reject non-regular, empty and Git LFS pointer files, then `translate_parse_errors`."""
    with translate_parse_errors():
        if not os.path.isfile(path):  # noqa: PTH113 - it never raises
            if path.is_symlink() and not os.path.exists(path):  # noqa: PTH110
                raise ReadError(describe_dangling_link(path))
            path.stat()  # Raises if the path is missing or inaccessible.
            raise ReadError("not a regular file")
        with path.open("rb") as file:
            start = file.read(64)
        if not start:
            raise ReadError("the file is empty")
        if start.startswith(b"version https://git-lfs"):
            raise ReadError("the file is a Git LFS pointer, not the data. Run `git lfs pull`.")
        yield


@contextlib.contextmanager
def translate_parse_errors() -> Iterator[None]:
    """Convert any exception that a parser raises into a `ReadError`.

    `ImportError` and running out of file descriptors are not caused by the file, so they propagate.
    """
    try:
        with memory.translate_memory_errors():
            yield
    except (ReadError, ImportError):
        raise
    except UsageError as error:
        raise ReadError(str(error)) from error
    except BlockingIOError as error:
        raise ReadError(f"the file is {LOCKED}") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            raise
        if isinstance(error, OSError) and error.errno:
            raise ReadError(os.strerror(error.errno)) from error
        raise ReadError("the file is corrupt, truncated, or does not follow its format") from error


@contextlib.contextmanager
def open_shapes(path: Path, ndim: int, options: ReadOptions) -> Iterator[ShapeArray]:
    """Open the shape or stack in an array file."""
    with guard_file_read(path), registry.ARRAYS[path.suffix.lower()](path) as arrays:
        yield ShapeArray.from_arrays(arrays, ndim, options)


class LoadedSource(NamedTuple):
    """One shape's data, held in memory, so that `sha256` covers exactly the input of `decode`."""

    sha256: Callable[[], str]
    decode: Callable[[], tuple[TransformedGrid | Mesh, Kind]]
    links: Sequence[str] | None = ()  # The other files that it was read from, or None if unknown.

    @staticmethod
    def from_grid(shape: TransformedGrid, kind: Kind, *, is_external: bool) -> "LoadedSource":
        """Hash the decoded grid, for files that are read lazily and may reference other files."""
        digest = hashlib.sha256(b"%a" % (shape.stored.shape,))
        digest.update(np.ascontiguousarray(shape.stored.words).data)
        return LoadedSource(digest.hexdigest, lambda: (shape, kind), None if is_external else ())


def load_source(path: Path, ndim: int, options: ReadOptions) -> LoadedSource:
    """Load a single-shape file. Call this and `decode` within `translate_parse_errors`."""
    suffix = path.suffix.lower()
    if ndim == 3 and registry.is_image(path):
        raise ReadError("the file is an image, which needs --recipe pixels")
    _check_suffix(path, registry.get_suffixes(ndim))
    if mesh := registry.MESHES.get(suffix):
        data = read_bytes(path, mesh.max_bytes)
        content = Content(data, read_linked_files(path, mesh.list_links(data), mesh.max_bytes))
        links = [*map(os.path.normpath, content.linked)]
        return LoadedSource(
            content.compute_sha256, lambda: (_decode_mesh(mesh, content), "mesh"), links
        )
    if grid := registry.GRIDS.get(suffix):
        content = Content(read_bytes(path, grid.max_bytes))
        return LoadedSource(content.compute_sha256, lambda: (grid.read(content, options), "voxels"))

    def decode_arrays(arrays: Mapping[str, LazyArray]) -> tuple[TransformedGrid, Kind]:
        if suffix == ".mat" and ndim == 3 and hsp.is_hsp(arrays):
            return hsp.assemble_blocks(arrays), "hsp"
        shapes = ShapeArray.from_arrays(arrays, ndim, options)
        if shapes.count is not None:
            raise ReadError("expected one shape, got a stack. Save stacks as .npy, .npz or .h5.")
        return TransformedGrid.from_grid(shapes.read_grid()), "voxels"

    if matlab.is_version_5(path):
        data = read_bytes(path, matlab.MAX_BYTES)
        compute_sha256 = Content(data).compute_sha256
        return LoadedSource(compute_sha256, lambda: decode_arrays(matlab.read_variables(data)))
    with registry.ARRAYS[suffix](path) as arrays:
        is_external = any(map(has_external_data, arrays.values()))
        return LoadedSource.from_grid(*decode_arrays(arrays), is_external=is_external)


def _decode_mesh(format: registry.MeshFormat, content: Content) -> Mesh:
    mesh = format.read(content)
    if not len(mesh.faces):
        if vertex_count := len(mesh.vertices):
            raise ReadError(
                f"the file has no faces: its {vertex_count:,} vertices form only a point cloud, "
                "lines or hidden triangles"
            )
        raise ReadError("the file has no faces and no vertices: the model is empty")
    return validate_mesh(*mesh)


def _check_suffix(path: Path, suffixes: Collection[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ReadError(f"the suffix must be one of {' '.join(suffixes)}, got {path.suffix!r}")


@contextlib.contextmanager
def _prefix_errors_with_path(path: Path) -> Iterator[None]:
    path.stat()  # A missing file raises `FileNotFoundError`, not `ReadError`.
    try:
        yield
    except ReadError as error:
        raise ReadError(f"{path}: {error}") from error


def read_voxels(
    path: StrPath, *, item: int | None = None, ndim: int | None = None, **options: Any
) -> NDArray[np.bool_]:
    """Read a voxel file as a bool array indexed [x, y, z], or an image as [row, column].

    Args:
        path: A .binvox, .mat, .npy, .npz, .h5 or .hdf5 file, or an image.
        item: Which shape of a stack to read. Without it, all are read, along a first axis.
        ndim: 2 to read arrays as 2D shapes.
        **options: `key`, `layout`, `above`, `below`, `binvox_dims` and `ink`, as in `ReadOptions`.

    Raises:
        ReadError: If the file is corrupt, too large or ambiguous. The message names the cause.

    Returns:
        (X, Y, Z) or (rows, columns) bools, after an axis of N for a whole stack.

    >>> jaxvox.read_voxels("examples/data/chair.binvox").shape
    (128, 128, 128)
    """
    path, read_options = to_local_path(path), ReadOptions(**options)
    ndim = validate_int("ndim", ndim or (2 if registry.is_image(path) else 3), 2, 3)
    item = None if item is None else validate_int("item", item, 0, 2**62)
    with _prefix_errors_with_path(path):
        if registry.can_hold_stack(path):
            with open_shapes(path, ndim, read_options) as shapes:
                if shapes.count and item is None:
                    return np.stack([unpack(shapes.read_grid(i)) for i in range(shapes.count)])
                if shapes.count:
                    item = validate_int("item", item, 0, shapes.count - 1)
                    return np.asarray(unpack(shapes.read_grid(item)))
        if item:
            raise ReadError(f"item is {item}, but the file holds one shape")
        if registry.is_mesh(path):
            raise ReadError("the file is a mesh. Use `voxelize(*read_mesh(path))`.")
        with guard_file_read(path):
            shape = cast(TransformedGrid, load_source(path, ndim, read_options).decode()[0])
        return np.ascontiguousarray(unpack(shape.apply_axis_order()))


def read_mesh(path: StrPath) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Read a .obj, .off, .stl, .ply, .glb or .gltf file as (vertices, faces), for `voxelize`.

    Returns:
        (V, 3) float64 vertices, and (F, 3) int64 triangles that index them.

    >>> np.savetxt("square.obj", ["v 0 0 0", "v 1 0 0", "v 1 1 0", "v 0 1 0", "f 1 2 3 4"], "%s")
    >>> jaxvox.read_mesh("square.obj")[1].tolist()
    [[0, 1, 2], [0, 2, 3]]
    """
    path = to_local_path(path)
    with _prefix_errors_with_path(path), guard_file_read(path):
        _check_suffix(path, registry.MESHES)
        return cast(Mesh, load_source(path, 3, ReadOptions()).decode()[0])
