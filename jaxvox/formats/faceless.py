"""The errors for mesh files that have vertices but no faces."""

from jaxvox.errors import ReadError


def create_point_cloud_error(point_count: int, *, may_be_truncated: bool = False) -> ReadError:
    """Set `may_be_truncated` if nothing in the file shows that it is complete."""
    alternative = ", or is truncated before its first face" if may_be_truncated else ""
    return ReadError(
        f"the file has no faces: it is a point cloud of {point_count:,} points{alternative}. "
        "Reconstruct a surface from the points first."
    )


def create_wireframe_error() -> ReadError:
    return ReadError("the file has no faces: it has lines, but no surface. Export it as polygons.")
