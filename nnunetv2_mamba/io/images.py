"""The reader and writer behind every command: a file is read correctly, or rejected with an `InputError`.

Images are SimpleITK images in LPS mm, without the file's metadata. Their direction matrix can be sheared.
"""

import zlib
from pathlib import Path
from types import ModuleType

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.discovery import (
    IMAGE_EXTENSIONS,
    RASTER_EXTENSIONS,
    require_utf8,
    split_channel_suffix,
    split_extension,
)
from nnunetv2_mamba.io.formats import itk, nifti, raster
from nnunetv2_mamba.io.formats.errors import format_cause, translate_read_errors
from nnunetv2_mamba.io.geometry import describe_difference, is_same_grid, make_image_like
from nnunetv2_mamba.io.header import ImageHeader, is_invertible
from nnunetv2_mamba.io.labels import decode_raster_mask, replace_single_colour, round_labels
from nnunetv2_mamba.utils.atomic import write_atomically
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json

_FORMATS = {".nii.gz": nifti, ".nii": nifti, ".nrrd": itk, ".mha": itk} | dict.fromkeys(RASTER_EXTENSIONS, raster)


def read_header(path: Path) -> ImageHeader:
    """Read the geometry of a 2D or 3D image, without its voxels.

    Args:
        path: A file with one of the `IMAGE_EXTENSIONS`, in any letter case.

    Returns:
        Its grid (`size`, `affine`, `dimension`, `spacing`, `origin`, `direction`) and `num_channels`.

    Raises:
        InputError: If the header is damaged, or declares several volumes or more than 2^31 voxels.
    """
    file_format = _get_format(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with translate_read_errors(path):
        header = file_format.read_header(path)
    if not is_invertible(header.affine):
        raise InputError(f"{path}: the header's axes are zero, parallel or not finite: {header.affine[:-1].tolist()}")
    return header


def read_image(path: Path) -> sitk.Image:
    """Read a scan with one channel.

    Args:
        path: An image file.

    Returns:
        Its intensities, after any rescaling that the header declares.

    Raises:
        InputError: If the file is truncated or damaged, contains NaN or infinite values, or has several channels.
    """
    image, *others = read_channels(path)
    if others:
        raise InputError(f"{path}: a colour image with {len(others) + 1} channels; expected one channel per file")
    return image


def read_channels(path: Path) -> list[sitk.Image]:
    """Read a scan that may have several channels, such as a colour PNG, with the checks of `read_image`.

    Args:
        path: An image file.

    Returns:
        One scalar image per channel, in nnU-Net's order.
    """
    header = read_header(path)
    with translate_read_errors(path):
        voxels = _get_format(path).read_voxels(path)
    require_finite(voxels, path)
    channels = np.moveaxis(voxels, -1, 0) if header.num_channels > 1 else [voxels]
    return [make_image_like(channel, header) for channel in channels]


def read_labels(path: Path) -> sitk.Image:
    """Read a mask, whatever type the file stores.

    Args:
        path: An image file. A palette image gives its indices.

    Returns:
        The labels as uint8, or as uint16 if one exceeds 255.

    Raises:
        InputError: If the file is damaged, or a value is not within rounding of an integer from 0 to 65535.
    """
    header, file_format = read_header(path), _get_format(path)
    with translate_read_errors(path):
        if file_format is raster:
            values = replace_single_colour(decode_raster_mask(*raster.read_raster(path)), path)
        else:
            values = file_format.read_voxels(path)
    require_finite(values, path)
    return make_image_like(round_labels(values, path, header.scale_factor), header)


def write_image(image: sitk.Image, path: Path, *, template: Path | None = None) -> None:
    """Write voxels and geometry, compressed and atomically. Metadata is dropped, since it can name the patient.

    Args:
        image: The image.
        path: The file, whose extension selects the format. A 3D TIFF also gets nnU-Net's JSON file of spacings.
        template: The file of a scan on the same grid. If both files are NIfTI, its version, sform, qform and units
            are copied, so that a viewer overlays the two whichever transform it prefers.

    Raises:
        InputError: If the file cannot be written completely. An existing file is then unchanged.
    """
    file_format, (stem, extension) = _get_format(path), split_extension(path)
    options = {}
    if template and file_format is _get_format(template) is nifti:
        if not is_same_grid(image, grid := read_header(template)):
            raise ValueError(f"{path} is not on the grid of template={template}: {describe_difference(image, grid)}")
        options["template"] = template
    try:
        with write_atomically(path) as partial_path:
            file_format.write_image(image, partial_path, extension, **options)
        if file_format is raster and image.GetDimension() == 3:
            case = split_channel_suffix(stem)[0]
            write_json({"spacing": image.GetSpacing()[::-1]}, path.with_name(f"{case}.json"))
    except (OSError, RuntimeError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: cannot be written ({format_cause(error)})") from error


def require_finite(voxels: np.ndarray, path: Path) -> None:
    """Reject NaN and infinite values.

    Args:
        voxels: An array of any numeric type.
        path: Its file or directory, for the error message.
    """
    if voxels.dtype.kind == "f" and not np.isfinite([voxels.min(), voxels.max()]).all():
        count = voxels.size - np.count_nonzero(np.isfinite(voxels))
        raise InputError(f"{path}: contains {count} NaN or infinite voxels; replace them with the background's value")


def _get_format(path: Path) -> ModuleType:
    require_utf8(path)
    if not (extension := split_extension(path)[1]):
        raise InputError(f"{path}: not an image file; the known extensions are {', '.join(IMAGE_EXTENSIONS)}")
    return _FORMATS[extension]
