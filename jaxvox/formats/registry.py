"""The reader for each file suffix. To add a format, write a module and register it here."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from jaxvox.formats import binvox, hdf5, images, matlab, npy, obj, off, ply, stl
from jaxvox.formats.arrays import LazyArray
from jaxvox.formats.content import Content
from jaxvox.formats.gltf.document import list_linked_files
from jaxvox.formats.gltf.scene import read_gltf
from jaxvox.grids.transforms import TransformedGrid
from jaxvox.meshes.mesh import Mesh
from jaxvox.options import ReadOptions


class MeshFormat(NamedTuple):
    read: Callable[[Content], Mesh]
    list_links: Callable[[bytes], list[str]] = lambda _: []  # Names of referenced files.
    max_bytes: int = 2**29


class GridFormat(NamedTuple):
    read: Callable[[Content, ReadOptions], TransformedGrid]
    ndim: int
    max_bytes: int = 2**29


MESHES = {
    ".obj": MeshFormat(obj.read_obj),
    ".off": MeshFormat(off.read_off),
    ".stl": MeshFormat(stl.read_stl),
    ".ply": MeshFormat(ply.read_ply),
    ".glb": MeshFormat(read_gltf, list_linked_files),
    ".gltf": MeshFormat(read_gltf, list_linked_files),
}
GRIDS = {
    ".binvox": GridFormat(binvox.read_binvox, 3, binvox.MAX_BYTES),
    **dict.fromkeys(images.SUFFIXES, GridFormat(images.read_image, 2)),
}
# Files of named arrays, which may hold 2D or 3D shapes, and are read lazily.
ARRAYS: dict[str, Callable[[Path], AbstractContextManager[Mapping[str, LazyArray]]]] = {
    ".npy": npy.open_npy,
    ".npz": npy.open_npz,
    ".h5": hdf5.open_hdf5,
    ".hdf5": hdf5.open_hdf5,
    ".mat": matlab.open_mat73,
}


def get_suffixes(ndim: int) -> tuple[str, ...]:
    """Return the suffixes of the formats that can hold `ndim`-dimensional shapes."""
    grids = (suffix for suffix, format in GRIDS.items() if format.ndim == ndim)
    return (*grids, *(MESHES if ndim == 3 else ()), *ARRAYS)


def is_mesh(path: Path) -> bool:
    return path.suffix.lower() in MESHES


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def can_hold_stack(path: Path) -> bool:
    """A .mat file always holds one shape, so large sets of them are listed without opening any."""
    return path.suffix.lower() in ARRAYS.keys() - {".mat"}
