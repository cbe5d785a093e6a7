"""Synthetic label maps, and helpers that write and score them."""

import csv
import json

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.evaluation.metrics import score_label
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.volumes import Volume

SPACING = (3.0, 1.0, 0.5)  # (z, y, x)
CUBE = np.s_[2:6, 2:6, 2:6]
FAR_CUBE = np.s_[8:10, 12:14, 16:18]
LABELS = {"background": 0, "lesion": 1}


def make_box_mask(*boxes, value=1, shape=(12, 16, 20)):
    array = np.zeros(shape, np.uint8)
    for box in boxes:
        array[box] = value
    return array


def make_blob_mask(seed, shape=(20, 36, 44), fraction=0.15, smoothness=1.5):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), smoothness)
    return (field > np.quantile(field, 1 - fraction)).astype(np.uint8)


def make_image(array, spacing=SPACING, oblique=False):
    image = sitk.GetImageFromArray(array, isVector=False)
    image.SetSpacing(spacing[::-1][: array.ndim])
    image.SetOrigin((10, -20, 30)[: array.ndim])
    if oblique:
        image.SetDirection(Rotation.from_euler("xyz", (12, -7, 20), degrees=True).as_matrix().ravel())
    return image


def score_arrays(reference, prediction, values=(1,), rules=None, spacing=SPACING, oblique=False, **options):
    volumes = [Volume.from_image(make_image(array, spacing, oblique)) for array in (reference, prediction)]
    return score_label(*volumes, values, rules or LesionRules(), **options)


def save_images(directory, cases, extension=".nii.gz", **grid):
    directory.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        sitk.WriteImage(
            make_image(case, **grid) if isinstance(case, np.ndarray) else case, directory / (name + extension)
        )
    return directory


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def read_array(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
