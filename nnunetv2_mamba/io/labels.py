"""Integer labels from the values that masks are stored as: rescaled numbers, palette indices and colours."""

import re
from pathlib import Path

import numpy as np

from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

MAX_LABEL = 2**16 - 1
COLOUR_FLAG = 1 << 24  # COLOUR_FLAG | 0xRRGGBB is the value of a colour that is not grey
_ROUNDING_TOLERANCE = 0.02  # nibabel's scaling to uint8 stores label 1 of 2 as 0.996


def round_labels(values: np.ndarray, path: Path, scale_factor: float = 1.0) -> np.ndarray:
    """Convert values that are within rounding of an integer to labels.

    Args:
        values: An array of any numeric type.
        path: Its file, for the error message.
        scale_factor: The file's rescale slope. Below 1, quantisation moves a label by up to half of it.

    Returns:
        The labels as uint8, or as uint16 if one exceeds 255.

    Raises:
        InputError: If a value is fractional, negative or greater than `MAX_LABEL`.
    """
    if values.dtype == np.uint8:
        return values
    low, high = values.min(), values.max()
    if not (low > -0.5 and high < MAX_LABEL + 0.5):  # false for NaN too
        raise InputError(f"{path}: values range from {low:g} to {high:g}, but labels lie between 0 and {MAX_LABEL}")
    dtype = np.uint8 if high < 255.5 else np.uint16
    if values.dtype.kind in "iu":
        return values.astype(dtype, copy=False)
    tolerance = _ROUNDING_TOLERANCE + (scale_factor / 2 if scale_factor < 0.9 else 0)
    labels = np.empty(values.shape, dtype)
    for index, plane in enumerate(values):  # plane by plane: a float64 CT mask is close to 1 GB
        labels[index] = rounded = np.rint(plane)
        errors = np.abs(plane - rounded)
        if errors.max() > tolerance:
            raise InputError(
                f"{path}: contains {plane.flat[errors.argmax()]:g}, but labels are integers; "
                "these look like probabilities, intensities or an interpolated mask"
            )
    return labels


def decode_raster_mask(pixels: np.ndarray, palette: np.ndarray | None) -> np.ndarray:
    """Reduce a raster mask to one value per pixel.

    Args:
        pixels: (..., channels): grey or palette indices, grey and alpha, RGB, or RGBA.
        palette: The (entries, 3) colours of an indexed image.

    Returns:
        Palette indices, grey levels, or `COLOUR_FLAG | 0xRRGGBB` for other colours. Transparent pixels are 0.
    """
    if palette is not None:
        if has_label_indices(pixels, palette):
            return pixels[..., 0]
        pixels = palette[pixels[..., 0]]
    values = pixels[..., 0]
    if pixels.shape[-1] >= 3:
        red, green, blue = (pixels[..., channel].astype(np.uint32) for channel in range(3))
        values = np.where((red == green) & (green == blue), red, COLOUR_FLAG | red << 16 | green << 8 | blue)
    if pixels.shape[-1] in (2, 4) and not (alpha := pixels[..., -1]).all():
        return np.where(alpha != 0, values, 0) if values.any() else alpha  # black on transparent: alpha is the mask
    return values


def has_label_indices(indices: np.ndarray, palette: np.ndarray) -> bool:
    """Distinguish a palette of labels from one that a PNG optimiser created, which numbers colours arbitrarily.

    Args:
        indices: The pixels of an indexed image.
        palette: Its (entries, 3) colours.

    Returns:
        False if the palette is grey, or if the image has black pixels although index 0 is another colour.
    """
    is_grey = not np.ptp(palette, axis=1).any()
    return not is_grey and not (palette[0].any() and not palette[np.unique(indices)].any(axis=1).all())


def replace_single_colour(values: np.ndarray, path: Path) -> np.ndarray:
    """Give the foreground of a mask drawn in one colour the value of its brightest component: 255 for pure red.

    Args:
        values: A `decode_raster_mask` result.
        path: Its file or directory, for the error message.

    Returns:
        Values without colours.

    Raises:
        InputError: If a colour occurs beside other foreground values, so that the labels are ambiguous.
    """
    if values.dtype != np.uint32 or values.max() < COLOUR_FLAG:
        return values
    foreground = np.unique(values[values != 0]).tolist()
    if len(foreground) > 1:
        raise InputError(
            f"{path}: contains the colours {format_truncated_list(map(format_mask_value, foreground), 12)}, which "
            "do not define label values. Save it as a greyscale or palette image; with `convert patterns`, name "
            "each colour instead, as in --label 'tumour=#ff0000'"
        )
    return (values != 0) * np.uint8(max(foreground[0].to_bytes(4)[1:]))


def parse_mask_value(text: str) -> int:
    """Parse a mask value as a user types it.

    Args:
        text: A decimal integer, or a colour such as "#ff0000".

    Returns:
        The value that `decode_raster_mask` gives it.
    """
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return int(decode_raster_mask(np.frombuffer(bytes.fromhex(text[1:]), np.uint8), None))
    if not text.isdecimal() or int(text) > MAX_LABEL:
        raise InputError(
            f"{text!r} is not a mask value; expected integers up to {MAX_LABEL} or colours, as in tumour=2,3 or "
            "'tumour=#ff0000'"
        )
    return int(text)


def format_mask_value(value: int) -> str:
    """Format a mask value for a message.

    Args:
        value: A label value or a colour.

    Returns:
        The text that `parse_mask_value` accepts.
    """
    return f"#{value - COLOUR_FLAG:06x}" if value >= COLOUR_FLAG else str(value)
