"""Reads the .npz files of probabilities that nnU-Net writes beside its masks.

nnU-Net restores a mask to the scan's axis order, but leaves the probabilities in its reader's, such as RAS.
"""

import itertools
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.optimize import linear_sum_assignment

from nnunetv2_mamba.evaluation.probabilities import compute_label_map, count_channels
from nnunetv2_mamba.evaluation.provenance import find_model_dataset_json
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.io.discovery import split_extension
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.io.model_directory import is_validation_directory
from nnunetv2_mamba.planning.orientation import get_model_orientation
from nnunetv2_mamba.planning.saved_plans import ORIENTATION_KEY
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json

MAX_NPY_HEADER_BYTES = 2**16

_AxisOrder = tuple[tuple[int, ...], tuple[int, ...]]  # a permutation of (z, y, x), then a step of 1 or -1 per axis


@dataclass(frozen=True)
class ProbabilityReader:
    """Reads one model's probabilities.

    Attributes:
        dataset: The model's dataset.json.
        orientation: The orientation code of its arrays, or None if they are in each mask file's own axis order.
    """

    dataset: DatasetJson
    orientation: str | None

    def read(self, mask_path: Path, mask: Volume) -> np.ndarray:
        """Read a mask's probabilities, and verify that nnU-Net's conversion of them gives that mask.

        Args:
            mask_path: The mask's file.
            mask: Its content, in any axis order.

        Returns:
            Shape (channels, z, y, x), in the axis order of `mask`.

        Raises:
            InputError: If the file is missing or damaged, or belongs to another prediction.
        """
        path = get_probabilities_path(mask_path)
        probabilities = _load_array(path, count_channels(self.dataset) * mask.array.size)
        try:
            labels = compute_label_map(probabilities, self.dataset, mask.voxel_cm3 * 1000)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        for order in self._list_axis_orders(mask_path, mask):
            if np.array_equal(_reorder(labels[None], order)[0], mask.array):
                return _reorder(probabilities, order)
        raise InputError(f"{path} does not reproduce {mask_path.name}: it is from another run, or the mask was edited")

    def read_optional(self, mask_path: Path, mask: Volume) -> tuple[np.ndarray | None, str | None]:
        """Call `read` for a command that also works without probabilities. Returns them, or else the error message."""
        try:
            return self.read(mask_path, mask), None
        except InputError as error:
            return None, str(error)

    def _list_axis_orders(self, mask_path: Path, mask: Volume) -> Iterator[_AxisOrder]:
        """The order that the plans imply comes first, because an empty or symmetric mask matches several.

        The others cover ensembles, which have no plans.json, and oblique scans, for which nibabel and ITK can disagree
        about the nearest orientation.
        """
        header = read_header(mask_path)
        image = sitk.Image([1] * header.dimension, sitk.sitkUInt8)
        image.SetDirection(header.direction)
        if self.orientation and header.dimension == 3:
            image = sitk.DICOMOrient(image, self.orientation)
        cosines = (mask.steps / mask.spacing[:, None]) @ Volume.from_image(image).steps.T  # (mask axis, array axis)
        mask_axes, axes = linear_sum_assignment(np.abs(cosines), maximize=True)
        yield tuple(axes), tuple(np.sign(cosines[mask_axes, axes]).astype(int))
        yield from itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))


def get_probabilities_path(mask_path: Path) -> Path:
    """Get the path of a mask's probabilities. The file need not exist."""
    return mask_path.with_name(mask_path.name[: -len(split_extension(mask_path)[1])] + ".npz")


def create_probability_reader(mask_directory: Path) -> ProbabilityReader | None:
    """Create the reader of a directory's probabilities.

    Args:
        mask_directory: The resolved path of nnU-Net's output directory, or of a fold's `validation` directory.

    Returns:
        The reader, or None if the model's dataset.json, which defines the channels, is not there.
    """
    if (dataset := find_model_dataset_json(mask_directory)) is None:
        return None
    is_validation = is_validation_directory(mask_directory)
    path = (mask_directory.parents[1] if is_validation else mask_directory) / "plans.json"
    plans = read_json(path, dict[str, Any], "a trained model's plans") if path.is_file() else {}
    if is_validation:  # it uses the preprocessed scans, which only nnU-Net's own reader has reoriented
        plans.pop(ORIENTATION_KEY, None)
    return ProbabilityReader(dataset, get_model_orientation(plans) if "image_reader_writer" in plans else None)


def find_probability_reader(mask_paths: Collection[Path]) -> ProbabilityReader | None:
    """Create the reader for one model's masks, or return None if none of them has probabilities that it can read."""
    found = next((path for path in mask_paths if get_probabilities_path(path).is_file()), None)
    return create_probability_reader(found.parent.resolve()) if found else None


def describe_read_errors(errors: Sequence[str | None]) -> list[str]:
    """Summarise the error message or None of each case, from `read_optional`, in at most one note."""
    messages = [error for error in errors if error]
    return [f"{len(messages)} of {len(errors)} cases have no confidences. The first: {messages[0]}"] if messages else []


def _load_array(path: Path, expected_size: int) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            member = archive.getinfo("probabilities.npy")
            if member.file_size > 8 * expected_size + MAX_NPY_HEADER_BYTES:
                raise ValueError(f"{member.file_size:,} bytes are too many for {expected_size:,} values")
            with archive.open(member) as file:
                return np.lib.format.read_array(file)
    except (OSError, KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: cannot be read as nnU-Net's probabilities ({error})") from None


def _reorder(channels: np.ndarray, order: _AxisOrder) -> np.ndarray:
    axes, steps = order
    return channels.transpose(0, *(axis + 1 for axis in axes))[:, :: steps[0], :: steps[1], :: steps[2]]
