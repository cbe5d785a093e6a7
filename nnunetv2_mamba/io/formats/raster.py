"""PNG, BMP and TIFF. As in nnU-Net, a pixel is 1 mm wide, unless a 3D TIFF has a JSON file with its spacing."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import tifffile
from PIL import Image
from pydantic import BaseModel, PositiveFloat

from nnunetv2_mamba.io.discovery import split_channel_suffix, split_extension
from nnunetv2_mamba.io.header import ImageHeader, validate_size
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json

_TIFF_EXTENSIONS = (".tif", ".tiff")


class Raster(NamedTuple):
    """Decoded pixels, before any palette is applied."""

    pixels: np.ndarray  # (y, x, channels), or (z, y, x, 1) for a TIFF stack
    palette: np.ndarray | None = None  # (entries, 3) uint8


class _SpacingJson(BaseModel):
    spacing: tuple[PositiveFloat, PositiveFloat, PositiveFloat]  # (z, y, x)


def read_header(path: Path) -> ImageHeader:
    """Read the size and the channel count. A palette counts as three channels, as in nnU-Net."""
    stem, extension = split_extension(path)
    if extension in _TIFF_EXTENSIONS:
        with tifffile.TiffFile(path) as file:
            shape, channel_axis = file.series[0].shape, _get_channel_axis(file)
        size = tuple(length for axis, length in enumerate(shape) if axis != channel_axis)[::-1]
        num_channels = 1 if channel_axis is None else shape[channel_axis]
    else:
        with Image.open(path) as image:
            size, num_channels = image.size, 3 if image.mode == "P" else len(image.getbands())
    validate_size(size, path, num_channels if len(size) > 2 else 1)
    spacing = [1.0] * len(size)
    candidates = [path.with_name(f"{name}.json") for name in (stem, split_channel_suffix(stem)[0])]
    if len(size) == 3 and (sidecar := next(filter(Path.is_file, candidates), None)):
        spacing = list(read_json(sidecar, _SpacingJson, "the spacing of a 3D TIFF").spacing[::-1])
    return ImageHeader(size, np.diag([*spacing, 1.0]), num_channels=num_channels)


def read_voxels(path: Path) -> np.ndarray:
    """Read intensities of shape (y, x) or (z, y, x), or (y, x, channels) if there are several channels."""
    pixels, palette = read_raster(path)
    if palette is not None:
        return palette[pixels[..., 0]]
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def read_raster(path: Path) -> Raster:
    """Read the stored values, and the palette of an indexed PNG or BMP."""
    palette = None
    if split_extension(path)[1] in _TIFF_EXTENSIONS:
        with tifffile.TiffFile(path) as file:
            pixels, channel_axis = file.asarray(), _get_channel_axis(file)
            _require_complete(file)
        pixels = pixels[..., None] if channel_axis is None else np.moveaxis(pixels, channel_axis, -1)
    else:
        with Image.open(path) as image:
            image.verify()  # decoding skips the checksums of a PNG's data chunks
        with Image.open(path) as image:
            pixels = np.atleast_3d(np.asarray(image))
            if image.mode == "P":
                palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    dtype = {"b1": np.uint8, "f2": np.float32}.get(pixels.dtype.str[1:], pixels.dtype.newbyteorder("="))
    return Raster(pixels.astype(dtype, copy=False), palette)


def write_image(image: sitk.Image, path: Path, extension: str) -> None:
    """Write the pixels, which the format must be able to store without loss."""
    pixels = sitk.GetArrayViewFromImage(image)
    if extension in _TIFF_EXTENSIONS:
        photometric = "rgb" if image.GetNumberOfComponentsPerPixel() > 2 else "minisblack"
        tifffile.imwrite(path, pixels, photometric=photometric, compression="zlib")
        return
    dtype = np.uint16 if extension == ".png" and pixels.max() > 255 else np.uint8
    if image.GetDimension() != 2 or not np.array_equal(converted := pixels.astype(dtype), pixels):
        raise InputError(
            f"{extension} cannot store a {image.GetDimension()}D image of {pixels.dtype} values from "
            f"{pixels.min():g} to {pixels.max():g}; use .tif"
        )
    Image.fromarray(converted).save(path, format=extension[1:])


def _get_channel_axis(file: tifffile.TiffFile) -> int | None:
    """The axis of a 2D colour image's samples. tifffile also stores a stack of 3 or 4 slices as planar RGB."""
    axes = file.series[0].axes
    return len(axes) - 1 if axes.endswith("S") else None


def _require_complete(file: tifffile.TiffFile) -> None:
    """tifffile only logs a warning for a stack that ends early, and returns the pages that it found."""
    handle = file.filehandle
    handle.seek(file.pages.next_page_offset or 0)
    if handle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise EOFError("the chain of pages does not end within the file")
