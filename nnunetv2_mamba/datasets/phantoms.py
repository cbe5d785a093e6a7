"""Synthetic CT-like scans: a body, a bright organ, and dark lesions inside it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunetv2_mamba.io.images import write_image
from nnunetv2_mamba.utils.files import write_json

SHAPE, SPACING = (16, 64, 64), (4.0, 2.0, 2.0)  # z, y, x
LABELS = {"background": 0, "organ": 1, "lesion": 2}


def make_phantom(seed: int, shape: Sequence[int] = SHAPE) -> tuple[sitk.Image, sitk.Image]:
    """Generate one scan.

    Args:
        seed: Determines the anatomy and the noise.
        shape: The array shape, (z, y, x).

    Returns:
        The int16 image in Hounsfield units, and its uint8 `LABELS`.
    """
    rng = np.random.default_rng(seed)
    positions = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), -1)

    def make_ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return np.linalg.norm((positions - centre) / radii, axis=-1) < 1

    centre, radii = rng.uniform(-0.15, 0.15, 3), rng.uniform(0.55, 0.75, 3)
    labels = make_ellipsoid(centre, radii).astype(np.uint8)
    for _ in range(rng.integers(1, 4)):
        lesion = make_ellipsoid(
            centre + radii * rng.uniform(-0.45, 0.45, 3), rng.uniform(0.13, 0.25) * np.array([2, 1, 1])
        )
        labels[lesion & (labels > 0)] = LABELS["lesion"]
    # The body is as dark as a lesion, so only the surrounding organ distinguishes them.
    body = np.where(make_ellipsoid(np.zeros(3), np.array([4, 1, 1])), 45.0, -1000.0)
    tissue = np.choose(labels, [body, rng.uniform(100, 125), rng.uniform(35, 55)])
    image = ndimage.gaussian_filter(tissue, (0, 0.6, 0.6)) + rng.normal(0, 12, shape)
    scan, mask = sitk.GetImageFromArray(image.astype(np.int16)), sitk.GetImageFromArray(labels)
    scan.SetSpacing(SPACING[::-1])
    mask.CopyInformation(scan)
    return scan, mask


def write_phantoms(directory: Path, num_training: int, num_test: int, shape: Sequence[int] = SHAPE) -> None:
    """Write an nnU-Net dataset of phantoms.

    Args:
        directory: The dataset's directory.
        num_training: The number of cases in imagesTr and labelsTr.
        num_test: The number of cases in imagesTs and labelsTs.
        shape: The array shape of each case, (z, y, x).
    """
    for seed in range(num_training + num_test):
        subset, case = "Tr" if seed < num_training else "Ts", f"phantom_{seed:03d}"
        paths = (
            directory / f"images{subset}" / f"{case}_0000.nii.gz",
            directory / f"labels{subset}" / f"{case}.nii.gz",
        )
        for image, path in zip(make_phantom(seed, shape), paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_image(image, path)
    dataset_json = {
        "channel_names": {"0": "CT"},
        "labels": LABELS,
        "numTraining": num_training,
        "file_ending": ".nii.gz",
    }
    write_json(dataset_json, directory / "dataset.json")
