"""Finding the shapes under the inputs, and naming them."""

import collections
import dataclasses
import fnmatch
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from jaxvox.errors import ReadError, UsageError
from jaxvox.formats.arrays import NoShapeError
from jaxvox.formats.reading import describe_dangling_link, open_shapes
from jaxvox.formats.registry import can_hold_stack, get_suffixes
from jaxvox.names import (
    describe_unmatched_names,
    get_sort_key,
    match_names,
    normalize_name,
    strip_variant,
)
from jaxvox.options import ReadOptions
from jaxvox.store import hdf5_file
from jaxvox.store.entries import Skipped
from jaxvox.store.schema import UNMATCHED

_SIDECAR_SUFFIXES = (".bin", ".csv", ".json", ".md", ".mtl", ".txt")
_KNOWN_FILE_SUFFIXES = {*get_suffixes(2), *get_suffixes(3), *_SIDECAR_SUFFIXES}


@dataclasses.dataclass(frozen=True, slots=True)
class Source:
    """One shape: a file, or item `item` of a stack. `file` is relative to the inputs' root."""

    name: str
    file: str
    path: Path
    item: int | None = None

    @property
    def numbered_name(self) -> str:
        """The name that the shape would have without a .txt of names beside its stack."""
        return self.name if self.item is None else f"{_strip_suffix(self.file)}#{self.item}"


@dataclasses.dataclass
class SourceListing:
    """The result of searching the inputs.

    Attributes:
        sources: The shapes, sorted by name.
        listing_errors: The stacks and directories whose shapes cannot be listed.
        unmatched: The lines of the list of names that match no shape.
        ignored: How many other files there are, by suffix.
    """

    sources: list[Source] = dataclasses.field(default_factory=list)
    listing_errors: list[Skipped] = dataclasses.field(default_factory=list)
    unmatched: list[Skipped] = dataclasses.field(default_factory=list)
    ignored: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def find_sources(
    inputs: Sequence[Path],
    ndim: int,
    options: ReadOptions,
    globs: Sequence[str],
    output: Path | None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> SourceListing:
    """Find the shapes in the files and directories `inputs`.

    Args:
        output: The output of the run, which is excluded if it lies under `inputs`.
        check_cancelled: Called for each file. It may raise to abort a long search.
    """
    if missing := [str(path) for path in inputs if not path.exists()]:
        raise UsageError(f"no such file or directory: {', '.join(missing)}")
    # Not `resolve`: a shape is named after the user's symlink, not after its target.
    inputs = [Path(os.path.normpath(path.absolute())) for path in inputs]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in inputs]))
    output = output and output.resolve()
    if any(path.resolve() == output for path in inputs):
        raise UsageError(f"output {output} is one of the inputs. Choose another output.")
    listing, suffixes = SourceListing(), get_suffixes(ndim)

    def to_relative_name(path: Path) -> str:
        return normalize_name(Path(*path.parts[len(root.parts) :]).as_posix())

    def add_directory_error(directory: Path, cause: str) -> None:
        name = to_relative_name(directory)
        listing.listing_errors.append(Skipped(name, name, cause))

    def add_sources(path: Path, file: str) -> None:
        try:
            listing.sources += _list_file_sources(path, file, ndim, options)
        except ReadError as error:
            if path in explicit or not isinstance(error, NoShapeError):
                listing.listing_errors.append(Skipped(_strip_suffix(file), file, str(error)))
            else:
                listing.ignored[path.suffix.lower()] += 1

    explicit = {path for path in inputs if not path.is_dir()}
    walked = _walk_files([p for p in inputs if p not in explicit], output, add_directory_error)
    for path in itertools.chain(sorted(explicit), (p for p in walked if p not in explicit)):
        check_cancelled()
        file, is_supported = to_relative_name(path), path.suffix.lower() in suffixes
        if not is_supported and _may_be_dangling_directory_link(path):
            add_directory_error(path, describe_dangling_link(path))
        elif globs and not any(_matches_glob(file, pattern) for pattern in globs):
            continue
        # Reading an earlier run's output would duplicate its shapes.
        elif path in explicit or (is_supported and not hdf5_file.is_jaxvox_output(path)):
            add_sources(path, file)
        else:
            listing.ignored[path.suffix.lower()] += 1
    _check_unique_variants(listing.sources)
    listing.sources.sort(key=lambda source: get_sort_key(source.name))
    return listing


def _walk_files(
    roots: list[Path], output: Path | None, on_error: Callable[[Path, str], None]
) -> Iterator[Path]:
    """Yield the files under `roots`, except hidden ones and `output`.

    Each resolved directory is visited once. Symlinks come last, so a real path takes precedence.
    """
    visited = {output}
    queue = collections.deque(sorted(roots, key=lambda root: (root.is_symlink(), root)))
    while queue:
        directory = queue.popleft()
        if (resolved := directory.resolve()) in visited:
            continue
        visited.add(resolved)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            on_error(directory, f"the directory cannot be listed: {error.strerror}")
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 - it never raises
                queue.append(directory / entry.name)
            elif entry.is_dir(follow_symlinks=False):
                queue.appendleft(directory / entry.name)
            elif not output or entry.name != output.name or resolved != output.parent:
                yield directory / entry.name


def _may_be_dangling_directory_link(path: Path) -> bool:
    is_dangling = path.is_symlink() and not os.path.exists(path)  # noqa: PTH110 - it never raises
    return is_dangling and path.suffix.lower() not in _KNOWN_FILE_SUFFIXES


def _strip_suffix(file: str) -> str:
    return file.removesuffix(PurePosixPath(file).suffix)


def _matches_glob(file: str, pattern: str) -> bool:
    """Whether `pattern` matches `file`, or its trailing components, ignoring case."""
    pattern = normalize_name(pattern).lower().removeprefix("**/")
    return any(fnmatch.fnmatchcase(file.lower(), prefix + pattern) for prefix in ("", "*/"))


def _list_file_sources(path: Path, file: str, ndim: int, options: ReadOptions) -> list[Source]:
    count, stem = None, _strip_suffix(file)
    if can_hold_stack(path):
        with open_shapes(path, ndim, options) as shapes:
            count = shapes.count
            listed = hdf5_file.read_stack_names(path, count) if count else None
    if count is None:
        return [Source(stem, file, path)]
    prefix = file[: file.rfind("/") + 1]
    names = [prefix + name for name in listed] if listed else [f"{stem}#{i}" for i in range(count)]
    return [Source(name, file, path, item) for item, name in enumerate(names)]


def _check_unique_variants(sources: Sequence[Source]) -> None:
    variants = collections.defaultdict(list)
    for source in sources:
        variants[strip_variant(source.name)].append(source.file)
    if conflicts := {name: files for name, files in variants.items() if len(files) > 1}:
        name, files = next(iter(conflicts.items()))
        all_files = (file.lower() for files in conflicts.values() for file in files)
        suffixes = {re.sub(r".*?((\.solid|\.surface)?\.[^./]*)$", r"\1", f) for f in all_files}
        choices = " or ".join(f"--glob '*{suffix}'" for suffix in sorted(suffixes))
        advice = f"Select one with {choices}" if len(suffixes) > 1 else "Rename or remove one."
        raise UsageError(
            f"{len(conflicts):,} shape(s) exist in several file variants, such as {name!r}: "
            f"{', '.join(files)}. {advice}"
        )


def select_sources(listing: SourceListing, lines: Sequence[str]) -> SourceListing:
    """Restrict `listing` to the shapes that `lines` match, and record the unmatched lines."""
    known = {name for source in listing.sources for name in (source.name, source.numbered_name)}
    names, unmatched = match_names(lines, known)
    if not names and not listing.listing_errors:
        raise UsageError(describe_unmatched_names(unmatched, known))
    selected = set(names)
    sources = [s for s in listing.sources if s.name in selected or s.numbered_name in selected]
    # A line that is not an exact name may also refer to shapes that cannot be listed.
    errors = [] if known.issuperset(lines) else listing.listing_errors
    return SourceListing(sources, errors, create_unmatched_records(unmatched))


def select_partition(listing: SourceListing, index: int, count: int) -> SourceListing:
    """Restrict `listing` to partition `index` of `count`, by a hash of each name alone."""
    if count == 1:
        return listing

    def is_selected(name: str) -> bool:
        digest = hashlib.sha256(f"partition {name!a}".encode()).digest()
        return int.from_bytes(digest[:8]) % count == index

    sources = [source for source in listing.sources if is_selected(source.name)]
    unmatched = [entry for entry in listing.unmatched if is_selected(entry.name)]
    return dataclasses.replace(listing, sources=sources, unmatched=unmatched)


def create_unmatched_records(lines: Iterable[str]) -> list[Skipped]:
    return [Skipped(line, line, UNMATCHED) for line in dict.fromkeys(lines)]
