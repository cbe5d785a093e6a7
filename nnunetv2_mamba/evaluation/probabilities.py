"""Converts class probabilities to a label map and to lesion confidences, with or without an operating point.

Probabilities have nnU-Net's layout, (channels, z, y, x), in float16 or float32: one softmax channel per label value,
or one sigmoid channel per region.
"""

from collections.abc import Collection, Mapping

import numpy as np

from nnunetv2_mamba.evaluation.components import Lesions
from nnunetv2_mamba.evaluation.operating_point import LesionCriteria
from nnunetv2_mamba.evaluation.volumes import Box, Volume, compute_bounding_box
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.utils.errors import InputError

REGION_THRESHOLD = 0.5  # nnU-Net's
VOLUME_TOLERANCE = 1e-6  # relative; headers store spacings as float32


def compute_label_map(
    probabilities: np.ndarray,
    dataset: DatasetJson,
    voxel_mm3: float,
    criteria: Mapping[str, LesionCriteria] | None = None,
) -> np.ndarray:
    """Convert probabilities to labels.

    A voxel that the criteria remove from a lesion gets the most probable of the labels without criteria. With
    regions, it keeps the value that the other regions give it.

    Args:
        probabilities: Shape (channels, z, y, x), in any axis order.
        dataset: The model's dataset.json.
        voxel_mm3: The volume of one voxel.
        criteria: The `criteria` of an `OperatingPoint`. Without any, the result is nnU-Net's own.

    Returns:
        The label map, of shape (z, y, x) and type uint8, or uint16 for values above 255.
    """
    check_probabilities(probabilities, dataset)
    criteria = criteria or {}
    check_label_names([*criteria, *(entry.organ for entry in criteria.values() if entry.organ)], dataset)
    needs_organ = any(entry.organ for entry in criteria.values())
    default_labels = _assign_labels(probabilities, dataset, {}) if needs_organ else None
    masks, detached = {}, []
    for name, entry in criteria.items():
        candidates = LesionCandidates(probabilities, dataset, name, criteria, entry.threshold, default_labels)
        lesions = candidates.find_lesions(entry.threshold)
        is_kept = select_by_volume(lesions.voxel_counts * voxel_mm3, entry.min_volume_mm3)
        if entry.organ:
            contact, outside = candidates.find_organ_contact(entry.organ)
            is_kept &= lesions.compute_means(contact) > 0
            detached.append((candidates.box, outside, get_organ_values(dataset, name, entry.organ)))
        masks[name] = candidates.box, lesions.select(is_kept)
    labels = _assign_labels(probabilities, dataset, masks)
    for box, outside, organ_values in detached:  # otherwise a removed lesion would leave an island of organ
        crop = labels[box]
        crop[outside] = np.where(np.isin(crop[outside], organ_values), 0, crop[outside])
    return labels


def compute_confidences(
    label_map: Volume, probabilities: np.ndarray, dataset: DatasetJson, values: Collection[int]
) -> np.ndarray | None:
    """Compute the confidence of each lesion in a label map: the mean probability of its voxels.

    Args:
        label_map: The labels, from any source.
        probabilities: Shape (channels, z, y, x), in the axis order of `label_map`.
        dataset: The model's dataset.json.
        values: The labels that form the lesion region.

    Returns:
        Shape (lesions,), in the order in which `nnUNetv2_mamba lesions` numbers them. None if the model predicts
        regions and `values` is not one of them.
    """
    channels = find_channels(dataset, values)
    if not channels:
        return None
    axial = label_map.to_axial()
    box = compute_bounding_box(values, axial)
    lesions = Lesions(axial.extract_mask(values, box))
    volumes = (Volume(probabilities[channel], label_map.steps, label_map.origin) for channel in channels)
    return lesions.compute_confidences(volume.to_axial().array[box] for volume in volumes)


class LesionCandidates:
    """One label's probabilities, cropped once to the box that its lesions occupy at any threshold of interest."""

    def __init__(
        self,
        probabilities: np.ndarray,
        dataset: DatasetJson,
        name: str,
        lesion_names: Collection[str],
        min_threshold: float,
        default_labels: np.ndarray | None = None,
        min_box: Box | None = None,
    ) -> None:
        """Find the box.

        Args:
            probabilities: Shape (channels, z, y, x).
            dataset: The model's dataset.json.
            name: The label or region.
            lesion_names: All labels that have criteria. Of these, a voxel can only get the most probable one.
            min_threshold: The lowest threshold that `find_lesions` will get.
            default_labels: nnU-Net's own label map. Only `find_organ_contact` needs it.
            min_box: A box that `box` must contain.
        """
        self.dataset, self.name, self.default_labels = dataset, name, default_labels
        [channel] = find_channels(dataset, dataset.regions[name])
        occupied = _exceeds(probabilities[channel], min_threshold)
        if default_labels is not None:
            for value in dataset.regions[name]:
                occupied |= default_labels == value
        if min_box:
            occupied[min_box] = True
        self.box = _compute_padded_box(occupied)
        self.scores = probabilities[channel][self.box]
        rivals = [] if has_regions(dataset) else [dataset.regions[other][0] for other in lesion_names if other != name]
        if rivals:
            self.scores = self.scores.copy()
        for rival in rivals:
            loses = np.less_equal if rival < channel else np.less  # the lower channel wins a tie, as in argmax
            self.scores[loses(_view_ordered(self.scores), _view_ordered(probabilities[rival][self.box]))] = 0

    def find_lesions(self, threshold: float) -> Lesions:
        """Find the components within `box` of the voxels whose probability exceeds `threshold`."""
        return Lesions(
            Volume.from_array(_exceeds(self.scores, threshold), f"{self.name} at the threshold {threshold:g}")
        )

    def find_organ_contact(self, organ: str) -> tuple[np.ndarray, np.ndarray]:
        """Find the voxels through which a lesion touches its organ. They do not depend on the threshold.

        Args:
            organ: The organ's label or region.

        Returns:
            Two masks within `box`. The first has nnU-Net's own organ, its 26-neighbours, and nnU-Net's own lesions
            that reach those, so that a lesion's core still counts at a high threshold. The second has nnU-Net's other
            lesions.
        """
        assert self.default_labels is not None
        labels = Volume.from_array(self.default_labels, self.name)
        contact = labels.extract_mask(get_organ_values(self.dataset, self.name, organ), self.box).array
        for axis in range(3):  # a separable dilation, much faster than scipy.ndimage
            view = np.moveaxis(contact, axis, 0)
            view[1:] |= view[:-1]
            view[:-1] |= view[1:]
        lesions = Lesions(labels.extract_mask(self.dataset.regions[self.name], self.box))
        is_attached = lesions.compute_means(contact) > 0
        contact |= lesions.select(is_attached)
        return contact, lesions.select(~is_attached)


def select_by_volume(volumes_mm3: np.ndarray, min_volume_mm3: float | np.ndarray) -> np.ndarray:
    """Test which lesions reach a minimum volume. The arguments broadcast."""
    return volumes_mm3 * (1 + VOLUME_TOLERANCE) >= min_volume_mm3


def get_organ_values(dataset: DatasetJson, name: str, organ: str) -> list[int]:
    """Get the values of the label or region `organ`, without those of the lesion `name` that it may include."""
    values = sorted(set(dataset.regions[organ]) - set(dataset.regions[name]))
    if not values:
        raise InputError(f"{organ!r} cannot be the organ of {name!r}, because it has no label value outside it")
    return values


def find_channels(dataset: DatasetJson, values: Collection[int]) -> list[int]:
    """Find the channels whose sum is the probability of a region.

    Args:
        dataset: The model's dataset.json.
        values: The labels that form the region.

    Returns:
        The channel indices. Empty if the model's output does not determine that probability.
    """
    if has_regions(dataset):
        return [index for index, region in enumerate(dataset.regions.values()) if set(region) == set(values)][:1]
    return [value for value in values if (value,) in dataset.regions.values()]


def has_regions(dataset: DatasetJson) -> bool:
    """Test whether a dataset's models have one sigmoid output per region, instead of a softmax over labels."""
    return any(isinstance(values, list) and len(values) > 1 for values in dataset.labels.values())


def count_channels(dataset: DatasetJson) -> int:
    """Count the outputs of a dataset's models."""
    return len(dataset.regions) if has_regions(dataset) else len({(0,), *dataset.regions.values()})


def check_label_names(names: Collection[str], dataset: DatasetJson) -> None:
    """Require that each of `names` is a foreground label or region of `dataset`."""
    for name in names:
        if name not in dataset.regions:
            raise InputError(f"dataset.json has no label {name!r}; its labels are {', '.join(dataset.regions)}")


def check_probabilities(probabilities: np.ndarray, dataset: DatasetJson) -> None:
    """Require that `probabilities` is a floating-point array with one 3D channel per output of the model."""
    channel_count = count_channels(dataset)
    if probabilities.ndim != 4 or len(probabilities) != channel_count or probabilities.dtype.kind != "f":
        raise InputError(
            f"the labels in dataset.json need floating-point probabilities of shape ({channel_count}, z, y, x), "
            f"not {probabilities.dtype} of shape {probabilities.shape}"
        )
    if has_regions(dataset) and len(dataset.regions_class_order or ()) != channel_count:
        raise InputError(f"regions_class_order in dataset.json needs one value for each of its {channel_count} regions")


def _assign_labels(
    probabilities: np.ndarray, dataset: DatasetJson, masks: Mapping[str, tuple[Box, np.ndarray]]
) -> np.ndarray:
    """nnU-Net's conversion to labels, in which `masks` replaces the channels of the labels that it names."""
    labels = np.zeros(probabilities.shape[1:], np.min_scalar_type(max(dataset.label_values)))
    if has_regions(dataset):
        for name, channel, value in zip(dataset.regions, probabilities, dataset.regions_class_order or (), strict=True):
            box, mask = masks.get(name) or ((), _exceeds(channel, REGION_THRESHOLD))
            np.copyto(labels[box], value, where=mask)
        return labels
    replaced = {dataset.regions[name][0]: entry for name, entry in masks.items()}
    ordered = _view_ordered(probabilities)
    for index, plane in enumerate(labels):  # by plane: argmax would copy the array and return int64
        maxima = ordered[0, index].copy()
        for value in range(1, len(ordered)):
            if value not in replaced:
                np.copyto(plane, value, where=ordered[value, index] > maxima)
                np.maximum(maxima, ordered[value, index], out=maxima)
    for value, (box, mask) in replaced.items():
        np.copyto(labels[box], value, where=mask)
    return labels


def _view_ordered(array: np.ndarray) -> np.ndarray:
    """Non-negative float16 values sort like their bit patterns, which NumPy compares many times faster."""
    return array.view(np.int16) if array.dtype == np.float16 else array


def _exceeds(array: np.ndarray, threshold: float) -> np.ndarray:
    return np.greater(_view_ordered(array), _view_ordered(np.array(threshold, array.dtype)), order="C")


def _compute_padded_box(mask: np.ndarray) -> Box:
    """The bounding box of a mask and its 26-neighbours, or the first voxel if the mask is empty."""
    projection = mask.any(axis=0)
    profiles = mask.any(axis=(1, 2)), projection.any(axis=1), projection.any(axis=0)
    indices = map(np.flatnonzero, profiles)
    return tuple(slice(max(int(axis[0]) - 1, 0), int(axis[-1]) + 2) if axis.size else slice(0, 1) for axis in indices)
