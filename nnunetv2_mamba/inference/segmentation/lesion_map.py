"""Numbers, measures and draws the lesions of one case."""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnunetv2_mamba.evaluation.burden import Burden, compute_burden, measure_lesions
from nnunetv2_mamba.evaluation.components import Lesions
from nnunetv2_mamba.evaluation.overlay import compute_field_mm, draw_overlay
from nnunetv2_mamba.evaluation.volumes import Volume, compute_bounding_box
from nnunetv2_mamba.inference.segmentation.results import SegmentedLesion
from nnunetv2_mamba.io.dataset_json import Regions
from nnunetv2_mamba.io.seg_nrrd import Segment
from nnunetv2_mamba.utils.errors import InputError

MAX_LESION_COUNT = 2000  # per case; each is a segment and an image on the page
MAX_OVERVIEW_COUNT = 50  # a whole slice takes about 100 kB of the page
_GOLDEN_RATIO_CONJUGATE = 0.618034  # successive multiples are far apart on the hue circle


@dataclass(frozen=True)
class LesionMap:
    """The lesions of a case, numbered from 1 by label and then by descending volume."""

    numbers: Volume  # each voxel's lesion number or 0, in the mask's axis order
    lesions: list[SegmentedLesion]
    burdens: list[Burden]
    interior_points: list[np.ndarray]  # (3,) each: a central voxel of the lesion, in LPS mm

    @property
    def segments(self) -> list[Segment]:
        """Each lesion's name and colour."""
        return [Segment(f"{lesion.label} {lesion.lesion}", _make_colour(lesion.lesion)) for lesion in self.lesions]


class LesionImages(NamedTuple):
    """PNG images of the axial slice through a lesion's interior point."""

    close_up: bytes
    overview: bytes | None


def number_lesions(case: str, mask: Volume, regions: Regions, probabilities: Mapping[str, np.ndarray]) -> LesionMap:
    """Find the lesions as the `lesions` command does, and add their confidences.

    Args:
        case: The case's name.
        mask: The labels.
        regions: Disjoint lesion regions.
        probabilities: Each region's probability, in the shape of `mask`.

    Raises:
        InputError: If there are more than `MAX_LESION_COUNT` lesions.
    """
    numbers = Volume(np.zeros(mask.array.shape, np.uint16), mask.steps, mask.origin)
    result, axial = LesionMap(numbers, [], [], []), mask.to_axial()
    for label, values in regions.items():
        box = compute_bounding_box(values, axial)
        lesions, first_number = Lesions(axial.extract_mask(values, box)), len(result.lesions) + 1
        if (count := len(result.lesions) + lesions.count) > MAX_LESION_COUNT:
            raise InputError(
                f"the prediction has {count:,} lesions, and the limit is {MAX_LESION_COUNT:,}; check that the scan "
                "suits the model, or set a minimum size with `nnUNetv2_mamba calibrate`"
            )
        rows = measure_lesions(case, label, lesions, first_number)
        probability = Volume(probabilities[label], mask.steps, mask.origin).to_axial()
        confidences = lesions.compute_confidences([probability.array[box]])
        result.lesions.extend(
            SegmentedLesion(*row, value) for row, value in zip(rows, confidences.tolist(), strict=True)
        )
        result.burdens.append(compute_burden(case, label, rows))
        result.interior_points.extend(lesions.find_interior_points())
        voxel_numbers = np.repeat(lesions.run_lesions + first_number, lesions.run_lengths)
        numbers.to_axial().array[box][lesions.mask.array] = voxel_numbers
    return result


def draw_lesions(lesion_map: LesionMap, intensities: np.ndarray) -> list[LesionImages]:
    """Draw every lesion, with an overview for the `MAX_OVERVIEW_COUNT` largest.

    Args:
        lesion_map: The lesions.
        intensities: The scan, in the shape of `lesion_map.numbers`.
    """
    numbers = lesion_map.numbers.to_axial()
    scan = Volume(intensities, lesion_map.numbers.steps, lesion_map.numbers.origin).to_axial()
    largest = set(sorted(lesion_map.lesions, key=lambda lesion: -lesion.volume_cm3)[:MAX_OVERVIEW_COUNT])
    images = []
    for lesion, point in zip(lesion_map.lesions, lesion_map.interior_points, strict=True):
        index, *centre = numbers.to_index(point).tolist()
        mask = numbers.array[index] == lesion.lesion
        arguments = scan.array[index], np.zeros_like(mask), mask, numbers.spacing.tolist(), centre
        field_mm = max(compute_field_mm(lesion.volume_cm3), 2 * lesion.axial_diameter_mm)
        overview = draw_overlay(*arguments, scale_unit="mm") if lesion in largest else None
        images.append(LesionImages(draw_overlay(*arguments, field_mm, scale_unit="mm"), overview))
    return images


def _make_colour(number: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((number - 1) * _GOLDEN_RATIO_CONJUGATE % 1, 0.75, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)
