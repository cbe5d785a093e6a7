"""Applies a loaded model and its operating point to one case."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.evaluation.operating_point import read_operating_point
from nnunetv2_mamba.evaluation.probabilities import compute_label_map, find_channels
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.inference.segmentation.inputs import hash_file, hash_texts
from nnunetv2_mamba.inference.segmentation.lesion_map import LesionMap, number_lesions
from nnunetv2_mamba.inference.segmentation.loading import LoadedCase
from nnunetv2_mamba.inference.segmentation.model import Model, select_lesion_regions
from nnunetv2_mamba.io.geometry import get_grid, make_image_like
from nnunetv2_mamba.utils.version import DISTRIBUTION_NAME, get_package_version


class Segmenter:
    """A model with its options. `segment` describes the arguments.

    Attributes:
        fingerprint: A digest of everything besides the input that determines a result.
        settings: A description of the model and the options, for the page.
    """

    def __init__(
        self,
        model: Model,
        *,
        labels: Mapping[str, int | Iterable[int]] | None,
        folds: Sequence[int | str] | None,
        checkpoint: str,
        device: str | None,
        use_mirroring: bool,
        use_operating_point: bool,
    ) -> None:
        from nnunetv2_mamba.inference.prediction import ScanPredictor  # a dry run needs no PyTorch

        self.model = model
        self.predictor = ScanPredictor(
            model.directory, folds=folds, checkpoint=checkpoint, device=device, use_mirroring=use_mirroring
        )
        folds = self.predictor.folds
        point = read_operating_point(model.directory, folds, checkpoint) if use_operating_point else None
        self.criteria = point.criteria if point else {}
        self.regions = select_lesion_regions(model.dataset, labels, self.criteria)
        criteria = "; ".join(f"{name}: {entry}" for name, entry in self.criteria.items())
        self.settings = {
            "Model": f"{self.predictor.plans['dataset_name']}, {model.directory.name}",
            "Weights": f"{checkpoint} of fold {', '.join(map(str, folds))}",
            "Mirroring": "as trained" if use_mirroring else "off",
            "Operating point": criteria or "uncalibrated (nnU-Net's own labels)",
            "Software": f"{DISTRIBUTION_NAME} {get_package_version()}, nnU-Net {version('nnunetv2')}",
        }
        paths = [model.directory / "plans.json", model.directory / "dataset.json"]
        for fold in folds:
            paths += sorted((model.directory / f"fold_{fold}").glob(f"{Path(checkpoint).stem}.*"))
        options = [value for key, value in self.settings.items() if key != "Model"]  # a model can be moved or zipped
        self.fingerprint = hash_texts([*map(hash_file, paths), *options, repr(self.regions)])

    def segment_case(self, name: str, case: LoadedCase) -> tuple[np.ndarray, LesionMap]:
        """Predict a case, and release `case.images`.

        Returns:
            The labels, as an array on `case.scan.even_grid`, and their lesions.
        """
        labels, probabilities = self._predict(case)
        labels = case.scan.restore_voxels(labels)
        mask = Volume.from_image(make_image_like(labels, case.measurement_grid), "the prediction")
        for label, probability in probabilities.items():
            probabilities[label] = case.scan.restore_voxels(probability).reshape(mask.array.shape)
        return labels, number_lesions(name, mask, self.regions, probabilities)

    def _predict(self, case: LoadedCase) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns the labels and each lesion region's probability, on the regular grid."""
        dataset, voxel_mm3 = self.model.dataset, get_grid(case.images[0]).voxel_volume
        channels = {label: find_channels(dataset, values) for label, values in self.regions.items()}
        requested = None if self.criteria else sorted(set().union(*channels.values()))  # criteria need all of them
        prediction = self.predictor.predict_case(case.images, case.paths, probability_channels=requested)
        case.images.clear()
        outputs = prediction.probabilities
        if self.criteria:
            volumes = outputs.reshape(len(outputs), -1, *outputs.shape[-2:])
            labels = compute_label_map(volumes, dataset, voxel_mm3, self.criteria).reshape(outputs.shape[1:])
        else:
            labels = sitk.GetArrayFromImage(prediction.labels)
        by_channel = dict(zip(requested or range(len(outputs)), outputs, strict=True))
        return labels, {
            label: sum((by_channel[channel] for channel in others), by_channel[first])
            for label, (first, *others) in channels.items()
        }
