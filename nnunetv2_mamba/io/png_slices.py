"""Masks that are stored as one PNG per DICOM slice."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nnunetv2_mamba.io.dicom import SliceStack
from nnunetv2_mamba.io.dicom_series import list_files, sort_naturally
from nnunetv2_mamba.io.formats.errors import translate_read_errors
from nnunetv2_mamba.io.formats.raster import Raster, read_raster
from nnunetv2_mamba.io.labels import decode_raster_mask, has_label_indices
from nnunetv2_mamba.utils.errors import InputError


def list_png_slices(path: Path) -> list[Path]:
    """Return the PNG files in the directory `path` in natural order, or nothing if `path` is a file."""
    return [file for file in list_files(path) if file.suffix.lower() == ".png"] if path.is_dir() else []


def read_png_slices(paths: Sequence[Path], stack: SliceStack) -> np.ndarray:
    """Stack PNG masks. A PNG has no position: it belongs to the DICOM file of the same rank by name.

    Args:
        paths: A `list_png_slices` result.
        stack: The series that the masks were drawn on.

    Returns:
        A (z, y, x) array of `decode_raster_mask` values on `stack.grid`.
    """
    slice_paths = [header.path for header in stack.slices]
    if len(paths) != len(slice_paths):
        raise InputError(f"{paths[0].parent}: {len(paths)} PNG masks for {len(slice_paths)} DICOM slices")
    png_by_slice = dict(zip(sort_naturally(slice_paths), paths, strict=True))
    planes = []
    colour_by_index: dict[int, list[int]] = {}
    for path in map(png_by_slice.__getitem__, slice_paths):
        pixels, palette = _read_png(path)
        if pixels.shape[1::-1] != stack.grid.size[:2]:
            raise InputError(f"{path}: its size is {pixels.shape[1::-1]}, but its image's is {stack.grid.size[:2]}")
        plane = decode_raster_mask(pixels, palette)
        if palette is not None and has_label_indices(pixels, palette):
            for index in np.unique(plane[plane != 0]).tolist():
                if colour_by_index.setdefault(index, palette[index].tolist()) != palette[index].tolist():
                    raise InputError(
                        f"{path}: palette index {index} has another colour than in the other slices, so the indices "
                        "are not labels. Save all slices with one palette, or as RGB"
                    )
        planes.append(plane.astype(np.min_scalar_type(plane.max())))
    return np.stack(planes)


def find_palette_indices(paths: Iterable[Path]) -> set[int]:
    """Collect the labels that palette images use.

    Args:
        paths: PNG files. Those without a palette of labels are skipped.

    Returns:
        The non-zero indices.
    """
    indices = set()
    for path in paths:
        pixels, palette = _read_png(path)
        if palette is not None and has_label_indices(pixels, palette):
            indices.update(np.unique(pixels[pixels != 0]).tolist())
    return indices


def _read_png(path: Path) -> Raster:
    with translate_read_errors(path):
        return read_raster(path)
