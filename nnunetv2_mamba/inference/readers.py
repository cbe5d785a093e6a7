"""The readers that predictors use in place of the one that a model's plans name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter

from nnunetv2_mamba.inference.input_checks import check_file_names, check_voxels
from nnunetv2_mamba.inference.reorientation import find_reorientation
from nnunetv2_mamba.io.discovery import VOLUME_EXTENSIONS, split_extension
from nnunetv2_mamba.io.geometry import Grid, get_grid, make_image_like, reorient_to_reference
from nnunetv2_mamba.io.images import read_channels, write_image
from nnunetv2_mamba.planning.intensities import ChannelExpectation
from nnunetv2_mamba.planning.orientation import (
    LPS_TO_RAS,
    STORED_ORDER_READERS,
    get_orientation,
    get_stored_orientation,
)
from nnunetv2_mamba.utils.errors import InputError

Properties = dict[str, Any]
SCAN_KEY = "mamba_scan"  # in a case's properties: the file and the grids that `VolumeReader.write_seg` needs
SLICE_SPACING_FACTOR = 999  # nnU-Net's convention for a 2D image


class CheckedReader(BaseReaderWriter):
    """Validates a case, and leaves reading and writing to nnU-Net's reader. For formats without patient coordinates.

    Args:
        stock_reader: The reader that the plans name.
        channels: The model's input channels.
    """

    def __init__(self, stock_reader: BaseReaderWriter, channels: Sequence[ChannelExpectation]) -> None:
        self.stock_reader, self.channels = stock_reader, channels

    def read_images(self, image_fnames: Sequence[str]) -> tuple[np.ndarray, Properties]:
        """Read and validate one case.

        Args:
            image_fnames: Its files, in channel order.

        Returns:
            Float32 voxels of shape (channels, z, y, x), and nnU-Net's case properties.
        """
        paths = [Path(name) for name in image_fnames]
        check_file_names(paths, self.channels)
        voxels, properties, channel_paths = self._read_files(paths)
        check_voxels(voxels, channel_paths, self.channels)
        return voxels, properties

    def read_seg(self, seg_fname: str) -> tuple[np.ndarray, Properties]:
        """Read a mask, such as a cascade's previous stage, in the axis order of `read_images`."""
        return self._read_files([Path(seg_fname)])[:2]

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: Properties) -> None:
        """Write a mask of shape (z, y, x) for the case that `properties` describes."""
        self.stock_reader.write_seg(seg, output_fname, properties)

    def _read_files(self, paths: Sequence[Path]) -> tuple[np.ndarray, Properties, list[Path]]:
        """Returns the voxels, the properties, and the file of each channel."""
        arrays, properties = zip(*map(self._read_with_stock_reader, paths), strict=True)
        for path, array, file_properties in zip(paths, arrays, properties, strict=True):
            actual = array.shape[1:], file_properties["spacing"]
            expected = arrays[0].shape[1:], properties[0]["spacing"]
            if actual[0] != expected[0] or not np.allclose(actual[1], expected[1]):
                raise InputError(f"{path} has the shape and spacing {actual}, but {paths[0]} has {expected}.")
        channel_paths = [path for path, array in zip(paths, arrays, strict=True) for _ in array]
        return np.concatenate(arrays), properties[0], channel_paths

    def _read_with_stock_reader(self, path: Path) -> tuple[np.ndarray, Properties]:
        if split_extension(path)[1] in (".png", ".bmp"):
            read_channels(path)  # detects damage that nnU-Net's reader does not
        try:
            return self.stock_reader.read_images([str(path)])
        except Exception as error:  # each format's library has its own exception types
            raise InputError(f"{path} cannot be read: {type(error).__name__}: {error}") from error


class VolumeReader(CheckedReader):
    """Reads with `io.images`, reorients to the model's orientation, and writes masks with the scan's own geometry.

    Args:
        stock_reader: The SimpleITK or nibabel reader that the plans name.
        channels: The model's input channels.
        orientation: The model's orientation code, or None to keep the stored axis order.
    """

    def __init__(
        self, stock_reader: BaseReaderWriter, channels: Sequence[ChannelExpectation], orientation: str | None
    ) -> None:
        super().__init__(stock_reader, channels)
        self.orientation, self.stock_reader_name = orientation, type(stock_reader).__name__

    def write_seg(self, seg: np.ndarray, output_fname: str, properties: Properties) -> None:
        if SCAN_KEY not in properties:
            return self._write_with_stock_reader(seg, output_fname, properties)
        scan, output_path = properties[SCAN_KEY], Path(output_fname)
        grid, stored_grid = (Grid(tuple(size), np.array(affine)) for size, affine in scan["grids"])
        labels = seg.astype(np.min_scalar_type(int(seg.max())), copy=False).reshape(grid.size[::-1])
        mask = reorient_to_reference(make_image_like(labels, grid), stored_grid, output_path, Path(scan["path"]))
        if _is_volume_file(output_path):
            write_image(mask, output_path, template=Path(scan["path"]))
        else:
            sitk.WriteImage(mask, output_fname, useCompression=True)

    def _write_with_stock_reader(self, seg: np.ndarray, output_fname: str, properties: Properties) -> None:
        """For a scan that nnU-Net's reader has read: in a streaming worker, or in the caller's own code."""
        if self.orientation and self.stock_reader_name in STORED_ORDER_READERS:
            scan_orientation = get_stored_orientation(properties)
            if scan_orientation not in (None, self.orientation):
                raise InputError(
                    f"{output_fname} was not written, because the mask would be wrong: its scan was read in the "
                    f"orientation {scan_orientation}, and the model was trained in {self.orientation}. Streaming "
                    "prediction of several cases cannot reorient scans for this model; nnUNetv2_predict does."
                )
        self.stock_reader.write_seg(seg, output_fname, properties)

    def _read_files(self, paths: Sequence[Path]) -> tuple[np.ndarray, Properties, list[Path]]:
        if len(paths) == 1 < len(self.channels):  # nnU-Net reads several channels from a file with vector voxels
            return super()._read_files(paths)
        images = [
            (path, image)
            for path in paths
            # SimpleITK reads further formats, such as GIPL, for which a model may have been trained.
            for image in (read_channels(path) if _is_volume_file(path) else [sitk.ReadImage(path)])
        ]
        stored_grid = get_grid(images[0][1])
        grid = find_reorientation(stored_grid, self.orientation).apply_to_grid(stored_grid)
        voxels = np.empty((len(images), *[1, *grid.size[::-1]][-3:]), np.float32)
        for channel, (path, image) in zip(voxels, images, strict=True):
            aligned = reorient_to_reference(image, grid, path, paths[0])
            channel[...] = sitk.GetArrayViewFromImage(aligned)
        return voxels, self._make_properties(paths[0], grid, stored_grid), [path for path, _ in images]

    def _make_properties(self, path: Path, grid: Grid, stored_grid: Grid) -> Properties:
        properties: Properties = {
            "spacing": get_array_spacing(grid),
            SCAN_KEY: {
                "path": str(path.absolute()),
                "grids": [(each.size, each.affine.tolist()) for each in (grid, stored_grid)],
            },
        }
        # nnUNetv2_ensemble writes its masks with the stock reader, which needs the geometry in its own form.
        if self.stock_reader_name.startswith("Nibabel"):
            original = grid if self.stock_reader_name in STORED_ORDER_READERS else stored_grid
            affines = {"original_affine": original.affine, "reoriented_affine": grid.affine}
            return properties | {"nibabel_stuff": {name: LPS_TO_RAS @ affine for name, affine in affines.items()}}
        geometry = {"spacing": grid.spacing, "origin": grid.origin, "direction": grid.direction}
        return properties | {"sitk_stuff": geometry | {"original_orientation": get_orientation(stored_grid.direction)}}


def get_array_spacing(grid: Grid) -> list[float]:
    """Get the spacing that nnU-Net's readers give an array of shape (z, y, x) on `grid`, which may be 2D."""
    spacing = list(grid.spacing[::-1])
    return spacing if grid.dimension == 3 else [SLICE_SPACING_FACTOR * max(spacing), *spacing]


def _is_volume_file(path: Path) -> bool:
    return split_extension(path)[1] in VOLUME_EXTENSIONS
