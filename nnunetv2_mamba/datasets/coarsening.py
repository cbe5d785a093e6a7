"""Converts an organ mask to a prompt that does not reveal where the lesions are."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

CELL_SIZE_MM = 8.0
MERGE_RADIUS_CELLS = 3  # components up to twice this far apart are one organ, which a lesion may have split


def coarsen_mask(organ: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Replace each part of a mask by its convex hull, on cells of about 8 mm.

    Hole filling is not enough: a tumour at the organ's surface leaves a concavity, not a hole.

    Args:
        organ: A boolean 2D or 3D mask.
        spacing: The voxel size in mm, in the array's axis order.

    Returns:
        A uint8 mask of the same shape, which contains `organ`.
    """
    cells = organ
    cell_widths = []  # per axis, the number of voxels in each cell
    for axis, (size, voxel_size) in enumerate(zip(organ.shape, spacing, strict=True)):
        # The cells depend on the scan alone, never on the mask. With an odd count no voxel centre lies on a cell
        # border, so a scan that is stored flipped gets the same cells.
        cell_count = min(size, int(size * voxel_size / CELL_SIZE_MM) | 1)
        cell_widths.append(np.bincount((2 * np.arange(size) + 1) * cell_count // (2 * size)))
        slabs = np.split(cells, np.cumsum(cell_widths[-1])[:-1], axis)
        cells = np.stack([slab.any(axis) for slab in slabs], axis)
    components, _ = ndimage.label(ndimage.maximum_filter(cells, 2 * MERGE_RADIUS_CELLS + 1))
    components *= cells
    prompt = np.zeros(cells.shape, np.uint8)
    for component, box in enumerate(ndimage.find_objects(components), 1):
        prompt[box] |= _fill_convex_hull(components[box] == component)
    for axis in reversed(range(organ.ndim)):
        prompt = prompt.repeat(cell_widths[axis], axis)
    return prompt


def _fill_convex_hull(cells: np.ndarray) -> np.ndarray:
    """Each cell is a small solid, so that, unlike in scikit-image, a single cell or a flat component has a hull."""
    surface = np.argwhere(cells & ~ndimage.binary_erosion(cells))
    offsets = 0.01 * np.vstack([np.eye(cells.ndim), -np.eye(cells.ndim)])
    facets = ConvexHull((surface[:, None] + offsets).reshape(-1, cells.ndim)).equations
    indices = np.ix_(*map(np.arange, cells.shape))
    is_inside = np.ones(cells.shape, bool)
    for *normal, offset in facets:
        is_inside &= sum((index * weight for index, weight in zip(indices, normal, strict=True)), offset) < 1e-6
    return is_inside
