"""The axis order in which nnU-Net's readers return a scan, as a code such as "LPS"."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.geometry import Grid
from nnunetv2_mamba.planning.saved_plans import ORIENTATION_KEY

STORED_ORDER_READERS = ("SimpleITKIO", "NibabelIO")
RAS_READERS = ("SimpleITKIOWithReorient", "NibabelIOWithReorient")
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse


def get_orientation(direction: tuple[float, ...]) -> str | None:
    """Get the orientation code of a SimpleITK direction matrix, or None for a 2D image."""
    return sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(direction) if len(direction) == 9 else None


def get_stored_orientation(properties: Mapping[str, Any]) -> str | None:
    """Get the orientation of an array that one of `STORED_ORDER_READERS` returned.

    Args:
        properties: The dictionary that the reader returned with the array.

    Returns:
        The orientation code, or None for a 2D image.
    """
    if "sitk_stuff" in properties:
        return get_orientation(properties["sitk_stuff"]["direction"])
    return get_orientation(Grid((1, 1, 1), LPS_TO_RAS @ properties["nibabel_stuff"]["original_affine"]).direction)


def get_model_orientation(plans: Mapping[str, Any]) -> str | None:
    """Get the orientation that a model was trained in.

    Args:
        plans: The model's saved plans.

    Returns:
        The orientation code, or None if the training images had none or it was not recorded.
    """
    return "RAS" if plans["image_reader_writer"] in RAS_READERS else plans.get(ORIENTATION_KEY)
