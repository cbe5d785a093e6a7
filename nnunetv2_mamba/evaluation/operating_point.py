"""A model's operating point: the criteria that convert its class probabilities to lesions.

It is a key of the model's plans.json, because nnU-Net's zip export and hub packager copy that file unchanged and omit
files that they do not know. `evaluation.probabilities` applies it.
"""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from nnunetv2_mamba.evaluation.checkpoints import FINAL_CHECKPOINT, compute_weights_digest
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json, write_json

OPERATING_POINT_KEY = "mamba_operating_point"

logger = logging.getLogger(__name__)


class LesionCriteria(BaseModel, frozen=True, extra="forbid"):
    """What counts as a lesion of one label or region.

    Attributes:
        threshold: A voxel belongs to a lesion if its probability exceeds this.
        min_volume_mm3: Smaller components are removed.
        organ: The name of the label or region that a component must touch, or None to keep it anywhere.
    """

    threshold: float = Field(default=0.5, gt=0, lt=1)
    min_volume_mm3: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    organ: str | None = None

    def __str__(self) -> str:
        contact = f", touching {self.organ}" if self.organ else ""
        return f"probability > {self.threshold:g}, at least {self.min_volume_mm3:g} mm3{contact}"


class OperatingPoint(BaseModel, frozen=True):
    """The result of `calibrate`. It contains no case names, since plans.json is published with the model.

    Attributes:
        criteria: The criteria of each lesion label or region, by its name in dataset.json.
        weights_digests: The `compute_weights_digest` of each fold whose predictions chose the criteria.
    """

    format_version: Literal[1] = 1
    criteria: dict[str, LesionCriteria]
    weights_digests: dict[int, str]


class _Plans(BaseModel):
    mamba_operating_point: OperatingPoint | None = None


def read_operating_point(
    model_directory: Path, folds: Iterable[int | str], checkpoint_name: str = FINAL_CHECKPOINT
) -> OperatingPoint | None:
    """Read a model's operating point, and verify that it was chosen for the weights that will predict.

    A fold that took no part in the calibration, such as `fold_all`, cannot be verified and logs a warning.

    Args:
        model_directory: The directory that contains plans.json and the folds.
        folds: The folds that will predict: numbers, or "all".
        checkpoint_name: The checkpoint that they will load, with or without its extension.

    Returns:
        The operating point, or None if the model has not been calibrated.

    Raises:
        InputError: If the entry is damaged or has a newer format, or a calibrated fold now has other weights.
    """
    point = read_json(model_directory / "plans.json", _Plans, "a trained model's plans").mamba_operating_point
    if point is None:
        return None
    digests = {str(fold): digest for fold, digest in point.weights_digests.items()}
    for fold in map(str, folds):
        fold_directory = model_directory / f"fold_{fold}"
        if fold not in digests:
            logger.warning(
                "%s: the operating point was chosen on folds %s, and has not been tested with fold %s",
                model_directory,
                ", ".join(digests),
                fold,
            )
        elif compute_weights_digest(fold_directory, checkpoint_name) != digests[fold]:
            raise InputError(
                f"{fold_directory / checkpoint_name} has other weights than the stored operating point was chosen "
                "for; run `nnUNetv2_mamba calibrate` again"
            )
    return point


def write_operating_point(point: OperatingPoint, model_directory: Path) -> None:
    """Store an operating point atomically, replacing any earlier one.

    Args:
        point: The operating point.
        model_directory: The directory that contains plans.json. The file's other keys are preserved.
    """
    path = model_directory / "plans.json"
    with FileLock(model_directory / ".lock"):  # the trainers write plans.json under the same lock
        plans = read_json(path, dict[str, Any], "a trained model's plans")
        write_json(plans | {OPERATING_POINT_KEY: point.model_dump(mode="json")}, path)
