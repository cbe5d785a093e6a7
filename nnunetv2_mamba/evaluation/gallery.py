"""Selects and draws the overlays of the report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.evaluation.cases import Case, EvaluationSet
from nnunetv2_mamba.evaluation.metrics import CaseScore, LesionScore
from nnunetv2_mamba.evaluation.overlay import compute_field_mm, draw_overlay, find_largest_slice
from nnunetv2_mamba.evaluation.scoring import read_label_maps
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import Regions
from nnunetv2_mamba.io.geometry import reorient_to_reference
from nnunetv2_mamba.io.images import read_channels, read_header
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.parallel import map_cases

CLOSE_UPS_PER_STATUS = 6


class Overlay(NamedTuple):
    """A figure of the report: a whole slice of a case, or a close-up of `lesion`."""

    label: str
    case: str
    caption: str
    lesion: LesionScore | None = None
    png: bytes = b""
    slice_number: int = 0  # from 1, in the order in which the reference file stores its slices
    slice_count: int = 0


def draw_gallery(
    evaluation_set: EvaluationSet,
    regions: Regions,
    scores: Sequence[CaseScore],
    lesions: Sequence[LesionScore],
    num_workers: int | None,
) -> tuple[list[Overlay], list[str]]:
    """Draw representative cases of each region and, unless it is an organ, missed lesions and false positives.

    Args:
        evaluation_set: The cases' files.
        regions: The regions to illustrate.
        scores: The scores of all cases.
        lesions: The scores of all lesions.
        num_workers: The number of processes, or None for the default.

    Returns:
        The overlays in display order, and a note for each scan that could not be drawn.
    """
    overlays: list[Overlay] = []
    for label in regions:
        label_scores = [score for score in scores if score.label == label]
        overlays += _select_cases(label_scores)
        for status in () if label_scores[0].is_organ else ("missed", "false_positive"):
            overlays += _select_lesions([row for row in lesions if (row.label, row.status) == (label, status)])
    by_case = defaultdict(list)
    for overlay in overlays:
        by_case[overlay.case].append(overlay)
    options = regions, evaluation_set.ignore_label, evaluation_set.length_unit
    jobs = [(case, by_case[case.name], *options) for case in evaluation_set.cases if case.name in by_case]
    results = map_cases(_draw_case, jobs, num_workers, "Drawing")
    drawn = {request: overlay for case_overlays, _ in results for request, overlay in case_overlays.items()}
    return [drawn[request] for request in overlays], [note for _, note in results if note]


def draw_side_by_side(
    cases: Sequence[Case], values: Sequence[int], ignore_label: int | None, length_unit: str
) -> tuple[str, list[bytes]]:
    """Draw one slice for several models: that in which the reference is largest.

    Args:
        cases: The same case once per model, with that model's prediction.
        values: The label values of the region to outline.
        ignore_label: The reference value of unannotated voxels.
        length_unit: The unit of the scale bar.

    Returns:
        A text such as "slice 3 of 20", and PNG images: the reference alone, then one per model.
    """
    masks: list[np.ndarray] = []  # (1, y, x) each
    for case in cases:
        reference, prediction, is_slice_order_reversed = _read_axial_label_maps(case, ignore_label)
        true = reference.extract_mask(values, np.s_[0:, 0:, 0:]).array
        index = find_largest_slice(true, true)
        box = np.s_[index : index + 1, 0:, 0:]
        masks.append(prediction.extract_mask(values, box).array)
    image, spacing = _read_scan(cases[0]), reference.spacing.tolist()
    plane = None if image is None else image[box]
    images = [
        draw_overlay(plane, true[box], mask, spacing, scale_unit=length_unit, window_on_reference=True)
        for mask in [np.zeros_like(masks[0]), *masks]
    ]
    return f"slice {len(true) - index if is_slice_order_reversed else index + 1} of {len(true)}", images


def _select_cases(scores: Sequence[CaseScore]) -> list[Overlay]:
    """The cases with the highest, median and lowest Dice. A case with Dice 0 gets its cause instead of a rank."""
    ranked = sorted((score for score in scores if score.dice is not None), key=lambda score: (score.dice, score.case))
    if not ranked:
        return []
    ranks = {len(ranked) // 2: "Median Dice", 0: "Lowest Dice", len(ranked) - 1: "Highest Dice"}
    overlays = []
    for index in sorted(ranks, reverse=True):
        score = ranked[index]
        if score.dice:
            caption = f"{ranks[index] if len(ranked) > 1 else 'Dice'}: {score.dice:.3f}"
        elif not score.predicted_cm3:
            caption = "Dice 0: empty prediction"
        else:
            caption = "Dice 0: no overlap" if score.reference_voxels else "Dice 0: empty reference"
        overlays.append(Overlay(score.label, score.case, caption))
    return overlays


def _select_lesions(lesions: Sequence[LesionScore]) -> list[Overlay]:
    """Lesions evenly spaced in size. Those without any overlap come first: the rest are only poorly outlined."""
    overlays: list[Overlay] = []
    for has_overlap in (False, True):
        rows = sorted((row for row in lesions if (row.iou > 0) == has_overlap), key=lambda row: -row.volume_cm3)
        count = min(len(rows), CLOSE_UPS_PER_STATUS - len(overlays))
        for index in np.linspace(0, len(rows) - 1, count).round().astype(int):
            row = rows[index]
            overlap = f"IoU {row.iou:.2g}" if has_overlap else "no overlap"
            overlays.append(
                Overlay(row.label, row.case, f"Lesion {row.lesion}, {row.volume_cm3:.3g} cm³, {overlap}", row)
            )
    return overlays


def _draw_case(
    case: Case, requests: list[Overlay], regions: Regions, ignore_label: int | None, length_unit: str
) -> tuple[dict[Overlay, Overlay], str | None]:
    reference, prediction, is_slice_order_reversed = _read_axial_label_maps(case, ignore_label)
    image, note = None, None
    try:
        image = _read_scan(case)
    except InputError as error:  # the scores do not depend on the scan, so they remain valid
        note = f"An overlay shows no scan: {error}"

    overlays, slice_count = {}, len(reference.array)
    for request in requests:
        values, centre, field_mm = regions[request.label], None, None
        if request.lesion:
            index, *centre = reference.to_index(request.lesion.interior_point_mm).tolist()
            field_mm = compute_field_mm(request.lesion.volume_cm3)
        else:
            masks = [volume.extract_mask(values, np.s_[0:, 0:, 0:]).array for volume in (reference, prediction)]
            index = find_largest_slice(*masks)
        box = np.s_[index : index + 1, 0:, 0:]
        true, predicted = (volume.extract_mask(values, box).array for volume in (reference, prediction))
        plane = None if image is None else image[box]
        png = draw_overlay(plane, true, predicted, reference.spacing.tolist(), centre, field_mm, scale_unit=length_unit)
        slice_number = slice_count - index if is_slice_order_reversed else index + 1
        overlays[request] = request._replace(png=png, slice_number=slice_number, slice_count=slice_count)
    return overlays, note


def _read_axial_label_maps(case: Case, ignore_label: int | None) -> tuple[Volume, Volume, bool]:
    """The reference and the prediction as axial slices, and whether the file stores those in reverse order."""
    reference, prediction = read_label_maps(case)
    is_slice_order_reversed = bool(reference.find_axial_axes()[1][0] < 0)
    reference, prediction = reference.to_axial(), prediction.to_axial()
    if ignore_label is not None:
        prediction.array[reference.array == ignore_label] = 0
    return reference, prediction, is_slice_order_reversed


def _read_scan(case: Case) -> np.ndarray | None:
    """The scan as axial slices on the reference's grid. A colour image becomes the mean of its RGB channels."""
    if case.image is None:
        return None
    channels = read_channels(case.image)
    scan = channels[0]
    if len(channels) >= 3:
        scan = sitk.NaryAdd([sitk.Cast(channel, sitk.sitkFloat32) for channel in channels[:3]]) / 3
    scan = reorient_to_reference(scan, read_header(case.reference), case.image, case.reference)
    return Volume.from_image(scan).to_axial().array
