"""Predicts a case that is in memory, and returns the result on the scan's own grid."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from nnunetv2_mamba.inference.input_checks import check_voxels
from nnunetv2_mamba.inference.model_loading import load_predictor
from nnunetv2_mamba.inference.readers import get_array_spacing
from nnunetv2_mamba.inference.reorientation import Reorientation, find_reorientation
from nnunetv2_mamba.inference.streaming import predict_streaming, should_stream
from nnunetv2_mamba.io.dataset_json import read_dataset_json
from nnunetv2_mamba.io.geometry import get_grid, make_image_like, reorient_to_reference
from nnunetv2_mamba.planning.intensities import get_channel_expectations
from nnunetv2_mamba.planning.orientation import get_model_orientation
from nnunetv2_mamba.utils.errors import InputError


@dataclass(frozen=True)
class Prediction:
    """A model's output for one case, on the grid of the case's first image.

    Attributes:
        labels: The mask that `nnUNetv2_predict` writes: uint8, or uint16 for 255 labels or more.
        probabilities: float32, of shape (requested channels, *shape of the array of `labels`). Channel i of a model is
            label i; for a model with regions, it is the i-th region of dataset.json after the background.
    """

    labels: sitk.Image
    probabilities: np.ndarray


class ScanPredictor:
    """A trained model, ours or stock, that predicts one case per call. It needs no `nnUNet_*` variable.

    Args:
        model_directory: Contains plans.json, dataset.json and the `fold_*` directories.
        folds: The folds whose logits are averaged, such as `[0, 1]` or `["all"]`. By default, every numbered fold that
            has the checkpoint, or `fold_all` if there is none.
        checkpoint: The file in each fold's directory, with or without its extension.
        device: Such as "cpu" or "cuda:1". By default, a CUDA GPU if there is one.
        use_mirroring: Average over the mirrored copies that the model was trained with.

    Attributes:
        folds: The folds in use.
        device: The device in use.
        plans: The content of plans.json.
        dataset: The content of dataset.json.
        channels: The images that a case consists of.

    Raises:
        InputError: If a file is missing or damaged, the device is unavailable, or the model is a cascade's last stage.

    Example:
        >>> predictor = ScanPredictor(Path("PromptMambaTrainer__nnUNetPlans__3d_fullres"), folds=[0])
        >>> labels = predictor.predict_case([read_image(path)], [path]).labels
    """

    def __init__(
        self,
        model_directory: Path,
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = "checkpoint_final",
        device: str | torch.device | None = None,
        use_mirroring: bool = True,
    ) -> None:
        self.dataset = read_dataset_json(model_directory / "dataset.json")
        self._predictor, self.folds = load_predictor(model_directory, folds, checkpoint, device, use_mirroring)
        self.device: torch.device = self._predictor.device
        self.plans: dict[str, Any] = self._predictor.plans_manager.plans
        channel_names = [name for _, name in sorted(self.dataset.channel_names.items())]
        schemes = self._predictor.configuration_manager.normalization_schemes
        self.channels = get_channel_expectations(self.plans, schemes, channel_names)

    def predict_case(
        self,
        images: Sequence[sitk.Image],
        paths: Sequence[Path],
        *,
        probability_channels: Sequence[int] | None = None,
    ) -> Prediction:
        """Validate, preprocess and predict one case.

        Args:
            images: One scalar image per channel, in any orientation, on one grid.
            paths: What error messages call each image. The files are not opened.
            probability_channels: The output channels whose probabilities are returned; by default all. Each takes
                4 bytes per voxel, and `[]` skips the softmax.

        Raises:
            InputError: If the number of images, their grids or their intensities do not fit the model.
        """
        predictor, label_manager, grid = self._predictor, self._predictor.label_manager, get_grid(images[0])
        all_channels = range(label_manager.num_segmentation_heads)
        channels = list(all_channels if probability_channels is None else probability_channels)
        if not set(channels) <= set(all_channels):
            raise InputError(f"probability_channels={channels}, but the model's channels are 0 to {all_channels[-1]}.")
        reorientation = find_reorientation(grid, get_model_orientation(self.plans))
        data, properties = self._preprocess_case(images, paths, reorientation)

        shape = (1, *grid.size[::-1])[-3:]
        labels = np.zeros((1, *shape), np.uint8 if len(label_manager.foreground_labels) < 255 else np.uint16)
        probabilities = np.zeros((len(channels), *shape), np.float32)
        if not label_manager.has_regions:  # outside nnU-Net's crop, the background is certain
            probabilities[np.equal(channels, 0)] = 1
        # Writing through views undoes the reorientation, nnU-Net's transposition and its crop.
        order = [1 + axis for axis in self.plans["transpose_forward"]]
        crop = [slice(*bounds) for bounds in properties["bbox_used_for_cropping"]]
        label_view, probability_view = (
            reorientation.apply_to_array(array).transpose(0, *order)[:, *crop] for array in (labels, probabilities)
        )

        def write_probabilities(index: tuple[slice | int, ...], logits: Tensor) -> None:
            values = label_manager.apply_inference_nonlin(logits)
            for view, channel in zip(probability_view, channels, strict=True):
                view[index] = values[channel].cpu().numpy()

        if should_stream(predictor, data):
            mask = predict_streaming(predictor, data, properties, write_probabilities if channels else None)
            reorientation.apply_to_array(labels)[0] = mask
        else:
            logits = predictor.predict_logits_from_preprocessed_data(data)
            del data
            for planes, slab in self._resample_logits(logits, properties):
                label_view[0, planes] = self._convert_to_labels(slab).cpu().numpy()
                if channels:
                    write_probabilities((planes,), slab)
        return Prediction(
            make_image_like(labels.reshape(grid.size[::-1]), grid),
            probabilities.reshape(len(channels), *grid.size[::-1]),
        )

    def _preprocess_case(
        self, images: Sequence[sitk.Image], paths: Sequence[Path], reorientation: Reorientation
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns the network's input, and nnU-Net's case properties."""
        predictor, grid = self._predictor, get_grid(images[0])
        aligned = [
            reorient_to_reference(image, grid, path, paths[0]) for image, path in zip(images, paths, strict=True)
        ]
        voxels = np.stack([sitk.GetArrayViewFromImage(image) for image in aligned], dtype=np.float32)
        voxels = reorientation.apply_to_array(voxels if grid.dimension == 3 else voxels[:, None])
        check_voxels(voxels, paths, self.channels)

        properties = {"spacing": get_array_spacing(reorientation.apply_to_grid(grid))}
        preprocess = predictor.configuration_manager.preprocessor_class(verbose=False).run_case_npy
        # Absent in nnU-Net 2.8 and in some custom preprocessors, which then also compute a mask that is not needed.
        options = {"return_seg": False} if "return_seg" in inspect.signature(preprocess).parameters else {}
        managers = predictor.plans_manager, predictor.configuration_manager
        voxels, _, properties = preprocess(voxels, None, properties, *managers, predictor.dataset_json, **options)
        return torch.from_numpy(np.ascontiguousarray(voxels, np.float32)), properties

    def _resample_logits(self, logits: Tensor, properties: dict[str, Any]) -> Iterator[tuple[slice, Tensor]]:
        """Yield the planes and float32 values of each slab at the scan's spacing. They never exist as a whole."""
        configuration = self._predictor.configuration_manager
        scan_spacing = [properties["spacing"][axis] for axis in self.plans["transpose_forward"]]
        planned_spacing = [None, *configuration.spacing][-3:]  # None: the axis is not resampled
        model_spacing = [planned or scan for planned, scan in zip(planned_spacing, scan_spacing, strict=True)]
        shape, spacings = properties["shape_after_cropping_and_before_resampling"], (model_spacing, scan_spacing)
        for planes, slab in configuration.resampling_fn_probabilities.iterate_slabs(
            logits, shape, spacings, self.device
        ):
            yield planes, slab.float()

    def _convert_to_labels(self, logits: Tensor) -> Tensor:
        label_manager = self._predictor.label_manager
        if label_manager.has_regions:
            return label_manager.convert_logits_to_segmentation(logits)
        return _find_largest_channel(logits)


def _find_largest_channel(logits: Tensor) -> Tensor:
    """`logits.argmax(0)` as int16. On a CPU, these vectorised passes are several times faster than that reduction."""
    maximum, indices = logits[0], logits.new_zeros(logits.shape[1:])
    for index, channel in enumerate(logits[1:], start=1):
        indices.clamp_(min=(channel - maximum).sign_().mul_(index))
        maximum = torch.maximum(maximum, channel)
    return indices.short()
