"""Adds each lesion's confidence to the result of `list_lesions`, for masks that have probabilities."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from nnunetv2_mamba.evaluation.burden import OUTPUT_SIGNATURES, Burden, Lesion, list_lesions
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.probabilities import compute_confidences
from nnunetv2_mamba.evaluation.probability_files import ProbabilityReader, describe_read_errors, find_probability_reader
from nnunetv2_mamba.evaluation.regions import select_regions
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import Regions
from nnunetv2_mamba.io.discovery import find_images, split_extension
from nnunetv2_mamba.io.images import read_labels
from nnunetv2_mamba.utils.files import write_csv
from nnunetv2_mamba.utils.parallel import map_cases


class LesionTable(NamedTuple):
    """The content of lesions.csv and burden.csv."""

    columns: list[str]  # the fields of `Lesion`, then "confidence" if there are probabilities
    lesions: list[SimpleNamespace]  # with one attribute per column
    burdens: list[Burden]
    notes: list[str]


def tabulate_lesions(
    masks: Path,
    output: Path | None = None,
    *,
    labels: Mapping[str, int | Iterable[int]] | None = None,
    confidences: bool = True,
    overwrite: bool = False,
    workers: int | None = None,
) -> LesionTable:
    """Measure every lesion as `list_lesions` does, and add its confidence.

    Args:
        masks: A label map, or a directory of them.
        output: A directory for lesions.csv and burden.csv. None writes nothing.
        labels: The value or values of each region to measure. By default, those of dataset.json, or every value.
        confidences: Read the .npz files beside the masks, if there are any.
        overwrite: Replace the files of an earlier call in `output`.
        workers: The number of processes.

    Returns:
        The tables. A confidence is None where the probabilities are missing or unusable, which the notes report.
    """
    paths = {split_extension(masks)[0]: masks} if masks.is_file() else find_images(masks)
    with create_output_directory(output, overwrite, "lesions", OUTPUT_SIGNATURES) as directory:
        lesions, burdens = list_lesions(masks, labels=labels, workers=workers)
        table = LesionTable(list(Lesion._fields), [SimpleNamespace(**row._asdict()) for row in lesions], burdens, [])
        if confidences and (reader := find_probability_reader(paths.values())):
            regions = select_regions(labels, reader.dataset).regions
            jobs = [(path, reader, regions) for path in paths.values()]
            values, errors = zip(*map_cases(_read_confidences, jobs, workers, "Reading probabilities"), strict=True)
            by_case = dict(zip(paths, values, strict=True))
            for row in table.lesions:
                row.confidence = by_case[row.case].get((row.label, row.lesion))
            table.columns.append("confidence")
            table.notes.extend(describe_read_errors(errors))
        if directory:
            write_csv(directory / "lesions.csv", table.columns, table.lesions)
            write_csv(directory / "burden.csv", Burden._fields, burdens)
    return table


def _read_confidences(
    path: Path, reader: ProbabilityReader, regions: Regions
) -> tuple[dict[tuple[str, int], float], str | None]:
    """The confidences by label and lesion number, and the reason if there are none."""
    mask = Volume.from_image(read_labels(path), str(path))
    probabilities, error = reader.read_optional(path, mask)
    if probabilities is None:
        return {}, error
    return {
        (label, number): confidence
        for label, values in regions.items()
        if (confidences := compute_confidences(mask, probabilities, reader.dataset, values)) is not None
        for number, confidence in enumerate(confidences.tolist(), 1)
    }, None
