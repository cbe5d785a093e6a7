"""Measures the lesions in masks that have no reference."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnunetv2_mamba.evaluation.components import Lesions
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.provenance import find_model_dataset_json, find_raw_dataset_json
from nnunetv2_mamba.evaluation.regions import RegionSelection, check_values_exist, select_regions
from nnunetv2_mamba.evaluation.volumes import Volume, compute_bounding_box
from nnunetv2_mamba.io.discovery import find_images, split_extension
from nnunetv2_mamba.io.images import read_labels
from nnunetv2_mamba.utils.files import write_csv
from nnunetv2_mamba.utils.parallel import map_cases

OUTPUT_SIGNATURES = {
    "lesions.csv": b"case,label,lesion,volume_cm3,axial_diameter_mm",
    "burden.csv": b"case,label,lesions,total_cm3,largest_cm3",
}


class Lesion(NamedTuple):
    """A row of lesions.csv. The centre of mass is in LPS patient coordinates."""

    case: str
    label: str
    lesion: int
    volume_cm3: float
    axial_diameter_mm: float
    centre_left_mm: float
    centre_posterior_mm: float
    centre_superior_mm: float


class Burden(NamedTuple):
    """A row of burden.csv: the lesions of one label in one case."""

    case: str
    label: str
    lesions: int
    total_cm3: float
    largest_cm3: float
    longest_axial_diameter_mm: float


def list_lesions(
    masks: Path | str,
    output: Path | str | None = None,
    *,
    labels: Mapping[str, int | Iterable[int]] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> tuple[list[Lesion], list[Burden]]:
    """Measure the volume, axial diameter and centre of every lesion.

    Args:
        masks: A label map, or a directory of them.
        output: A directory for lesions.csv and burden.csv. None writes nothing.
        labels: The value or values of each region to measure. By default, those of dataset.json, or every value.
        overwrite: Replace the files of an earlier call in `output`.
        workers: The number of processes.

    Returns:
        The lesions, largest first within each case and label, and one burden per case and label.

    Raises:
        InputError: If a mask cannot be read, or `labels` has a value that neither dataset.json nor any mask has.
    """
    masks = Path(masks).absolute()
    paths = {split_extension(masks)[0]: masks} if masks.is_file() else find_images(masks)
    mask_directory = (masks.parent if masks.is_file() else masks).resolve()
    dataset = find_model_dataset_json(mask_directory) or find_raw_dataset_json(mask_directory)
    selection = select_regions(labels, dataset)
    with create_output_directory(output, overwrite, "lesions", OUTPUT_SIGNATURES) as directory:
        jobs = [(case, path, selection) for case, path in paths.items()]
        results = map_cases(_measure_case, jobs, workers, "Measuring")
        present_values = set().union(*(values for values, _ in results))
        regions = selection.resolve(present_values or {1})  # a scan without lesions keeps its row
        check_values_exist(regions, present_values, dataset)
        groups = {
            (case, label): by_label.get(label, [])
            for case, (_, by_label) in zip(paths, results, strict=True)
            for label in regions
        }
        lesions = [lesion for rows in groups.values() for lesion in rows]
        burdens = [compute_burden(case, label, rows) for (case, label), rows in groups.items()]
        if directory:
            write_csv(directory / "lesions.csv", Lesion._fields, lesions)
            write_csv(directory / "burden.csv", Burden._fields, burdens)
    return lesions, burdens


def _measure_case(case: str, path: Path, selection: RegionSelection) -> tuple[set[int], dict[str, list[Lesion]]]:
    """The foreground values in a mask, and its lesions by label."""
    volume = Volume.from_image(read_labels(path), str(path)).to_axial()
    by_label = {}
    for label, values in selection.get_regions(volume).items():
        lesions = Lesions(volume.extract_mask(values, compute_bounding_box(values, volume)))
        by_label[label] = measure_lesions(case, label, lesions)
    return set(volume.extents), by_label


def measure_lesions(case: str, label: str, lesions: Lesions, first_number: int = 1) -> list[Lesion]:
    """Make the rows of one label in one case. `lesions` must be those of an axial volume."""
    table = np.column_stack([lesions.volumes_cm3, lesions.compute_diameters_mm(), lesions.centres_mm])
    return [Lesion(case, label, number, *row) for number, row in enumerate(table.tolist(), first_number)]


def compute_burden(case: str, label: str, lesions: list[Lesion]) -> Burden:
    """Summarise the rows of one label in one case."""
    volumes = [lesion.volume_cm3 for lesion in lesions]
    max_diameter = max((lesion.axial_diameter_mm for lesion in lesions), default=0.0)
    return Burden(case, label, len(lesions), sum(volumes, 0.0), max(volumes, default=0.0), max_diameter)
