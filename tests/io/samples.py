"""A small label map on an oblique grid, and NIfTI files with chosen header fields."""

import nibabel
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

LABELS = np.random.default_rng(0).integers(0, 3, (20, 30, 40), dtype=np.uint8)  # (z, y, x)
RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
AXIAL = nibabel.affines.from_matvec(np.diag([-0.8, -0.8, 2.5]), [10, 20, 0])
MIRRORED = AXIAL @ nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [LABELS.shape[2] - 1, 0, 0])
TILTED = np.array([[2, 0, 0, -30], [0, 1.8966473, 0, -30], [0, 0.6346093, 2.5, 10], [0, 0, 0, 1]])


def make_oblique_image(array=LABELS):
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing((0.7, 0.9, 3.0))
    image.SetOrigin((-120.3, 55.1, 801.7))
    image.SetDirection(Rotation.from_euler("xyz", (12, -7, 20), degrees=True).as_matrix().ravel())
    return image


def save_nifti(path, voxels=LABELS, sform=AXIAL, qform=None, image_class=nibabel.Nifti1Image, units="mm", dtype=None):
    """Write a (z, y, x) array with nibabel. A transform that is None gets the code 0."""
    image = image_class(voxels.T, None, dtype=dtype or voxels.dtype)
    image.header.set_qform(next(one for one in (qform, sform, AXIAL) if one is not None), int(qform is not None))
    image.header.set_sform(sform, 0 if sform is None else 2)
    image.header.set_xyzt_units(units)
    image.header["descrip"] = "Private Name"
    nibabel.save(image, path)
    return path
