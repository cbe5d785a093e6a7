"""Scores a model on labelled cases, to show what the export changed."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from nnunetv2_mamba.evaluation.metrics import score_label
from nnunetv2_mamba.evaluation.regions import select_regions
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.inference.input_checks import check_file_names
from nnunetv2_mamba.inference.prediction import ScanPredictor
from nnunetv2_mamba.io.discovery import find_images, find_scans
from nnunetv2_mamba.io.geometry import reorient_to_reference
from nnunetv2_mamba.io.images import read_channels, read_labels
from nnunetv2_mamba.io.model_directory import normalize_case_name
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list


@dataclass(frozen=True)
class LabelledCase:
    """A case's scans in channel order, and its reference labels."""

    scan_paths: list[Path]
    reference_path: Path


def find_labelled_cases(images: Path, references: Path, names: list[str] | None) -> dict[str, LabelledCase]:
    """Pair scans with references.

    Args:
        images: The directory of scans, named as for nnUNetv2_predict.
        references: The directory of reference labels.
        names: The cases to use. By default, all in `images`.

    Raises:
        InputError: If a case has no scan or no reference.
    """
    scans, reference_paths = find_scans(images), find_images(references)
    selected = list(map(normalize_case_name, names) if names else scans)
    for directory, kind, paths in ((images, "scan", scans), (references, "reference", reference_paths)):
        if missing := set(selected) - paths.keys():
            raise InputError(f"{directory} has no {kind} for {format_truncated_list(missing)}.")
    return {
        name: LabelledCase([path for _, path in sorted(scans[name].items())], reference_paths[name])
        for name in selected
    }


def measure_dice(predictor: ScanPredictor, cases: dict[str, LabelledCase], description: str) -> dict[str, float | None]:
    """Predict the cases, and average each label's Dice as `evaluate` does.

    Args:
        predictor: The model.
        cases: From `find_labelled_cases`.
        description: For the progress bar.

    Returns:
        The mean by label or region. None if no reference and no prediction contains it.
    """
    dataset, selection = predictor.dataset, select_regions(None, predictor.dataset)
    scores: dict[str, list[float]] = {label: [] for label in dataset.regions}
    for case in tqdm(cases.values(), description, leave=False, disable=None):
        check_file_names(case.scan_paths, predictor.channels)
        channels = [(image, path) for path in case.scan_paths for image in read_channels(path)]
        images, paths = zip(*channels, strict=True)
        labels = reorient_to_reference(read_labels(case.reference_path), images[0], case.reference_path, paths[0])
        reference = Volume.from_image(labels, str(case.reference_path))
        regions = selection.get_regions(reference)
        prediction = Volume.from_image(predictor.predict_case(images, paths, probability_channels=[]).labels)
        for label, values in regions.items():
            score, _ = score_label(reference, prediction, values, LesionRules(), ignore_label=dataset.ignore_label)
            if score.dice is not None:
                scores[label].append(score.dice)
    return {label: statistics.fmean(values) if values else None for label, values in scores.items()}
