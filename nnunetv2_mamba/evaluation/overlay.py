"""Draws one slice of a scan with the outlines of a reference and a prediction."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

FULL_VIEW_PIXELS, CLOSE_UP_PIXELS = 420, 210  # the longer side
REFERENCE_COLOUR = (0, 220, 255)  # cyan and orange are distinguishable with every common colour vision deficiency
PREDICTION_COLOUR = (255, 150, 0)
TICK_COLOUR = (255, 0, 200)
SCALE_BAR_COLOUR = (255, 255, 160)
TICK_PIXELS, MARGIN_PIXELS = 20, 8
MIN_FIELD_MM = 50


def draw_overlay(
    image: np.ndarray | None,
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float] = (1.0, 1.0, 1.0),
    centre: Sequence[int] | None = None,
    field_mm: float | None = None,
    *,
    scale_unit: str | None = None,
    window_on_reference: bool = False,
) -> bytes:
    """Draw the slice that `find_largest_slice` selects, with the reference in cyan and the prediction in orange.

    Args:
        image: The scan, of shape (z, y, x) or (y, x). None gives a black background.
        reference: A mask of the same shape. Every non-zero voxel is foreground.
        prediction: Another one.
        spacing: The voxel size, in the arrays' axis order.
        centre: A (y, x) index, which ticks on the four edges point at.
        field_mm: The width of a close-up around `centre`. By default the whole slice is drawn.
        scale_unit: The unit of `spacing`, such as "mm". If given, a scale bar is drawn.
        window_on_reference: Choose the grey levels by the reference alone, so that they are equal for all models.

    Returns:
        A PNG file's content, with square pixels.
    """
    shape = (-1, *reference.shape[-2:])
    reference, prediction = reference.reshape(shape), prediction.reshape(shape)
    pixel_size = np.array(spacing[-2:], float)
    row, column = centre or [size // 2 for size in shape[1:]]
    row_radius, column_radius = np.ceil(field_mm / 2 / pixel_size).astype(int) if field_mm else shape[1:]
    top, left = max(row - row_radius, 0), max(column - column_radius, 0)
    view = np.s_[
        find_largest_slice(reference, prediction), top : row + row_radius + 1, left : column + column_radius + 1
    ]

    masks = [reference[view] != 0, prediction[view] != 0]
    window_mask = masks[0] if window_on_reference else masks[0] | masks[1]
    grey = np.zeros(masks[0].shape) if image is None else _apply_window(image.reshape(shape)[view], window_mask)
    extent = pixel_size * grey.shape
    longer_side = CLOSE_UP_PIXELS if field_mm else FULL_VIEW_PIXELS
    height, width = np.ceil(extent / extent.max() * longer_side).astype(int).tolist()
    pixels = np.array(Image.fromarray(grey.astype(np.uint8)).resize((width, height)).convert("RGB"))
    # The reference's line is wider, so both are visible where they coincide.
    for mask, colour, line_width in zip(masks, [REFERENCE_COLOUR, PREDICTION_COLOUR], [2, 1], strict=True):
        resized = _resize_mask(mask, height, width)
        pixels[ndimage.binary_dilation(resized, iterations=line_width) & ~ndimage.binary_erosion(resized)] = colour
    if centre:
        y, x = int((row - top + 0.5) * height / grey.shape[0]), int((column - left + 0.5) * width / grey.shape[1])
        edges = np.r_[:TICK_PIXELS, -TICK_PIXELS:0]
        pixels[max(y - 1, 0) : y + 2, edges % width] = TICK_COLOUR
        pixels[edges % height, max(x - 1, 0) : x + 2] = TICK_COLOUR
    canvas = Image.fromarray(pixels)
    if scale_unit:
        _draw_scale_bar(canvas, float(extent[1]), scale_unit)
    png = io.BytesIO()
    canvas.save(png, "PNG")
    return png.getvalue()


def find_largest_slice(reference: np.ndarray, prediction: np.ndarray) -> int:
    """Find the slice in which the union of two masks is largest.

    Args:
        reference: A mask of shape (z, y, x).
        prediction: Another one.

    Returns:
        Its index along z.
    """
    return int(np.argmax([np.count_nonzero(np.logical_or(*pair)) for pair in zip(reference, prediction, strict=True)]))


def compute_field_mm(volume_cm3: float) -> float:
    """Compute the width of a lesion's close-up: about three diameters."""
    return max(MIN_FIELD_MM, 35 * volume_cm3 ** (1 / 3))


def _resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    resized = np.array(Image.fromarray(mask).resize((width, height), Image.Resampling.NEAREST))
    rows, columns = np.nonzero(mask)  # downsampling must not drop a small lesion
    resized[(2 * rows + 1) * height // (2 * len(mask)), (2 * columns + 1) * width // (2 * mask.shape[1])] = True
    return resized


def _apply_window(plane: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Map the intensities in and around `mask` to 0..255. A CT's full range would hide a liver tumour."""
    plane = np.nan_to_num(plane.astype(np.float32), posinf=0, neginf=0)
    neighbourhood = plane[ndimage.binary_dilation(mask, iterations=6)] if mask.any() else plane
    low, high = np.percentile(neighbourhood, [5, 99])
    margin = 0.6 * (high - low) or np.inf
    low, high = max(low - margin, plane.min()), min(high + margin, plane.max())
    return np.clip((plane - low) / ((high - low) or 1), 0, 1) * 255


def _draw_scale_bar(canvas: Image.Image, view_width: float, unit: str) -> None:
    """A bar of 1, 2 or 5 times a power of ten, at most a third of `view_width`, in the bottom left corner."""
    power = 10 ** math.floor(math.log10(view_width / 3))
    length = max((factor * power for factor in (2, 5) if factor * power <= view_width / 3), default=power)
    left, bottom = MARGIN_PIXELS, canvas.height - MARGIN_PIXELS
    right = left + max(round(length / view_width * canvas.width), 1) - 1
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(14)
    text, text_position = f"{length:g} {unit}", (left, bottom - 6)
    _, text_top, text_right, _ = draw.textbbox(text_position, text, font, "ls")
    draw.rectangle((left - 2, text_top - 2, text_right + 2, bottom), fill="black")
    draw.rectangle((left - 2, bottom - 4, right + 2, bottom + 2), fill="black")
    draw.rectangle((left, bottom - 2, right, bottom), fill=SCALE_BAR_COLOUR)
    draw.text(text_position, text, SCALE_BAR_COLOUR, font, "ls")
