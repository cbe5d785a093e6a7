"""Pairs predictions with references, and determines their labels, scans and caveats."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_mamba.evaluation import provenance
from nnunetv2_mamba.evaluation.regions import RegionSelection, select_regions
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.io.discovery import RASTER_EXTENSIONS, find_images, find_scans, split_extension
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.io.model_directory import (
    check_validation_directory,
    find_folds,
    find_out_of_fold_predictions,
    get_dataset_directory,
    is_validation_directory,
    normalize_case_name,
    read_dataset_name,
)
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list


@dataclass(frozen=True)
class Case:
    """The files of one case."""

    name: str
    reference: Path
    prediction: Path
    image: Path | None
    fold: int | None
    source: str | None


@dataclass(frozen=True)
class EvaluationSet:
    """The cases to evaluate, and what applies to all of them."""

    reference_directory: Path
    cases: list[Case]
    dataset: DatasetJson | None
    selection: RegionSelection
    ignore_label: int | None
    length_unit: str  # "mm", or "px" for files that store no pixel size
    prompt_is_oracle: bool
    notes: list[str]


@dataclass(frozen=True)
class _Predictions:
    paths: dict[str, Path]
    folds: dict[str, int]  # empty unless the predictions are a model's validation folds
    reference_directory: Path
    scans: provenance.PredictionInput


def find_evaluation_set(
    reference: Path | None,
    prediction: Path,
    *,
    images: Path | None,
    labels: Mapping[str, int | Iterable[int]] | None,
    ignore_label: int | None,
    folds: Collection[int] | None,
    predicted_only: bool,
) -> EvaluationSet:
    """Find and cross-check the files to evaluate, without reading voxels.

    Args:
        reference: The absolute directory of reference labels. A model directory implies one.
        prediction: The absolute directory of predictions, or a model directory.
        images: The directory of scans, if the user named it.
        labels: The regions to score, instead of the dataset's.
        ignore_label: The value of unannotated voxels, instead of the dataset's.
        folds: The folds of a model directory to use.
        predicted_only: Whether references without a prediction are skipped instead of rejected.

    Returns:
        The cases, sorted by name.
    """
    if not prediction.is_dir():
        raise InputError(f"{prediction}: no such directory")
    notes: list[str] = []
    if is_model := any(path.is_dir() for path in prediction.glob("fold_*")):
        predictions = _find_model_predictions(reference, prediction, folds, notes)
    else:
        predictions = _find_plain_predictions(reference, prediction, folds, notes)
    reference, paths = predictions.reference_directory, predictions.paths

    references = find_images(reference)
    if unmatched := paths.keys() - references.keys():
        files = format_truncated_list({paths[name].name for name in unmatched})
        raise InputError(f"{reference} has no reference for {files} in {prediction}")
    if missing := references.keys() - paths.keys():
        if not (is_model or predicted_only):
            files = format_truncated_list({references[name].name for name in missing})
            raise InputError(
                f"{prediction} has no prediction for {files} in {reference}; to score only the cases that were "
                "predicted, pass --predicted-only"
            )
        notes.append(f"Only {len(paths)} of the {len(references)} reference cases were predicted.")

    reference_dataset = provenance.find_dataset_json(reference, reference.parent)
    model_dataset = provenance.find_model_dataset_json(prediction)
    if reference_dataset and model_dataset and not labels:
        _check_same_labels(reference_dataset, model_dataset, reference, prediction, notes)
    dataset = reference_dataset or model_dataset
    selection = select_regions(labels, dataset)
    if ignore_label is None and dataset:
        ignore_label = dataset.ignore_label
    if ignore_label is not None and ignore_label < 1:
        raise InputError(f"the ignore label must be 1 or more, not {ignore_label}")
    if ignore_label and selection.allowed_values:
        selection = RegionSelection(selection.regions, selection.allowed_values | {ignore_label})

    is_oracle = _detect_oracle(model_dataset or reference_dataset, predictions, images, notes)
    scans = _find_overlay_scans(images, predictions, notes)
    sources = {
        normalize_case_name(case): source
        for described in (model_dataset, reference_dataset)
        for case, source in (described.case_sources if described else {}).items()
    }
    cases = [
        Case(name, references[name], path, scans.get(name), predictions.folds.get(name), sources.get(name))
        for name, path in sorted(paths.items())
    ]
    length_unit = get_length_unit(cases[0].reference)
    if length_unit == "px":
        notes.append("The files store no pixel size, so lengths and volumes take a pixel as 1 mm along each axis.")
    return EvaluationSet(reference, cases, dataset, selection, ignore_label, length_unit, is_oracle, notes)


def _find_model_predictions(
    reference: Path | None, model_directory: Path, folds: Collection[int] | None, notes: list[str]
) -> _Predictions:
    dataset_name = read_dataset_name(model_directory)

    def find_subdirectory(root_variable: str, name: str) -> Path | None:
        directory = get_dataset_directory(root_variable, dataset_name)
        return directory / name if directory and (directory / name).is_dir() else None

    reference = (
        reference
        or find_subdirectory("nnUNet_preprocessed", "gt_segmentations")
        or find_subdirectory("nnUNet_raw", "labelsTr")
    )
    if reference is None:
        raise InputError(
            f"the labels of {model_directory} are under neither nnUNet_preprocessed nor nnUNet_raw; "
            "set one of those variables, or give REFERENCE_DIR before the model directory"
        )
    predictions = find_out_of_fold_predictions(model_directory, folds)
    case_folds = {case: prediction.fold for case, prediction in predictions.items()}
    if not folds:
        skipped = find_folds(model_directory).keys() - case_folds.values()
        notes += [f"Fold {fold} has not been validated and is omitted." for fold in sorted(skipped)]
    scans = find_subdirectory("nnUNet_raw", "imagesTr")
    paths = {case: prediction.path for case, prediction in predictions.items()}
    return _Predictions(paths, case_folds, reference, provenance.PredictionInput(scans, [scans] if scans else []))


def _find_plain_predictions(
    reference: Path | None, directory: Path, folds: Collection[int] | None, notes: list[str]
) -> _Predictions:
    if reference is None or folds:
        raise InputError(
            f"{directory} is not a model directory, as it has no fold_0, fold_1, ...; "
            "for plain predictions give REFERENCE_DIR PREDICTION_DIR and no --folds"
        )
    if is_validation_directory(directory):
        try:
            check_validation_directory(directory)
        except InputError as error:  # naming this directory is how training cases are scored on purpose
            notes.append(f"These are not verified held-out scores. {error}")
    return _Predictions(find_images(directory), {}, reference, provenance.find_prediction_input(directory))


def _check_same_labels(
    reference_dataset: DatasetJson, model_dataset: DatasetJson, reference: Path, prediction: Path, notes: list[str]
) -> None:
    """A model from another dataset may number its labels differently, which would score the wrong voxels."""
    reference_regions, model_regions = reference_dataset.regions, model_dataset.regions
    for name, values in reference_regions.items():
        if model_regions.get(name, values) != values:
            raise InputError(
                f"dataset.json defines {name!r} as {list(values)} for {reference} but {list(model_regions[name])} "
                f"for {prediction}; renumber one side, or select regions with --labels NAME=VALUE"
            )
    if reference_regions != model_regions:
        notes.append(
            f"The references' labels {reference_regions} are scored by value; the model's are {model_regions}."
        )


def _detect_oracle(
    dataset: DatasetJson | None, predictions: _Predictions, images: Path | None, notes: list[str]
) -> bool:
    """An ambiguous input directory can set the oracle flag, but never counts as evidence against it."""
    directories = [images, predictions.scans.directory] if images else predictions.scans.candidates
    reasons = ["the dataset's prompts"] if dataset and dataset.prompt_is_oracle else []
    if any(provenance.find_prompts_json(directory).prompt_is_oracle for directory in directories if directory):
        reasons.append("the prompts of the predicted scans")
    is_input_known = predictions.folds or images or predictions.scans.directory
    if reasons:
        notes.insert(
            0,
            f"Oracle prompts: {' and '.join(reasons)} were made from the reference labels. "
            "These scores do not show how the model performs on unlabelled scans.",
        )
    elif dataset and dataset.prompt_channel is not None and not is_input_known:
        notes.append(
            "The model takes a prompt, but the scans that it read were not found, so it is unknown whether their "
            "prompts were made from the labels. Name their directory with --images."
        )
    return bool(reasons)


def _find_overlay_scans(images: Path | None, predictions: _Predictions, notes: list[str]) -> dict[str, Path]:
    """Each case's first channel. A missing scan is an error only in a directory that the user named."""
    reference = predictions.reference_directory
    sibling = reference.parent / reference.name.replace("labels", "images")
    directory = images or predictions.scans.directory or (sibling if sibling != reference else None)
    if directory is None or not (images or directory.is_dir()):
        return {}
    try:
        # A scan without a channel suffix can still end in four digits, as in `case_0012.nii.gz`.
        scans = find_images(directory) | {case: files[min(files)] for case, files in find_scans(directory).items()}
        if missing := predictions.paths.keys() - scans.keys():
            raise InputError(f"{directory} has no scan for {format_truncated_list(missing)}")
    except InputError as error:
        if images:
            raise
        notes.append(f"The overlays show no scans: {error}")
        return {}
    return scans


def get_length_unit(path: Path) -> str:
    """Get the unit of an image file's spacing: "mm", or "px" if it stores no pixel size."""
    return "px" if split_extension(path)[1] in RASTER_EXTENSIONS and set(read_header(path).spacing) == {1} else "mm"
