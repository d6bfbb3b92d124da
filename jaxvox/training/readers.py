"""Opening stores or an HDF5 file for reading."""

from collections.abc import Sequence
from pathlib import Path

from jaxvox.errors import UsageError
from jaxvox.filesystem import is_hdf5
from jaxvox.store.hdf5_reader import Hdf5Reader
from jaxvox.store.reader import SnapshotNumbers, StoreReader
from jaxvox.store.storage import Location

# Both read batches of shapes by row index, as NumPy arrays, and are thread-safe.
type Reader = StoreReader | Hdf5Reader


def open_reader(locations: Sequence[Location], snapshot: SnapshotNumbers = None) -> Reader:
    files = [Path(path) for path in locations if is_hdf5(path) and not Path(path).is_dir()]
    if files and len(locations) > 1:
        raise UsageError(f"only stores can be opened together, but {files[0]} is an HDF5 file")
    return Hdf5Reader(files[0]) if files else StoreReader(locations, snapshot)
