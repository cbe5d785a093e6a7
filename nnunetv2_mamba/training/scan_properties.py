"""Properties of the training scans that prediction relies on, and a check of the preprocessed data."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_mamba.io.model_directory import get_dataset_directory
from nnunetv2_mamba.planning.intensities import has_hounsfield_histogram
from nnunetv2_mamba.planning.orientation import STORED_ORDER_READERS, get_stored_orientation
from nnunetv2_mamba.planning.saved_plans import HOUNSFIELD_CHANNELS_KEY, ORIENTATION_KEY
from nnunetv2_mamba.training.nnunet_compat import load_case_properties
from nnunetv2_mamba.utils.errors import InputError

MAX_PROPERTY_SAMPLES, MAX_SCAN_SAMPLES = 100, 3


def describe_training_scans(
    plans: PlansManager,
    configuration: ConfigurationManager,
    file_extension: str,
    preprocessed_directory: Path,
    cases: Sequence[str],
) -> dict[str, Any]:
    """Measure the training scans' orientation and intensity units.

    Args:
        plans: The dataset's plans.
        configuration: The configuration that is trained.
        file_extension: `file_ending` in dataset.json.
        preprocessed_directory: The configuration's preprocessed cases.
        cases: The names of the training cases.

    Returns:
        The entries to add to the saved plans: see `planning.saved_plans`.
    """
    entries: dict[str, Any] = {}
    if plans.plans["image_reader_writer"] in STORED_ORDER_READERS:
        properties = (load_case_properties(preprocessed_directory, case) for case in _sample_cases(cases))
        entries[ORIENTATION_KEY] = Counter(map(get_stored_orientation, properties)).most_common(1)[0][0]

    # The preprocessed cases cannot serve here: CT normalisation has clipped them.
    raw_directory = get_dataset_directory("nnUNet_raw", plans.dataset_name) or Path()
    ct_scans = {
        channel: [
            raw_directory / "imagesTr" / f"{case}_{channel:04d}{file_extension}"
            for case in _sample_cases(cases, MAX_SCAN_SAMPLES)
        ]
        for channel, scheme in enumerate(configuration.normalization_schemes)
        if scheme == "CTNormalization"
    }
    if all(path.is_file() for paths in ct_scans.values() for path in paths):
        reader = plans.image_reader_writer_class()
        entries[HOUNSFIELD_CHANNELS_KEY] = [
            channel
            for channel, paths in ct_scans.items()
            if all(has_hounsfield_histogram(reader.read_images([str(path)])[0]) for path in paths)
        ]
    return entries


def check_preprocessed_spacing(
    plans: PlansManager, configuration: ConfigurationManager, preprocessed_directory: Path, cases: Sequence[str]
) -> None:
    """Reject preprocessed data that was resampled for other plans with the same `data_identifier`.

    Args:
        plans: The dataset's plans.
        configuration: The configuration that is trained.
        preprocessed_directory: The configuration's preprocessed cases.
        cases: The cases to sample from.
    """
    if configuration.preprocessor_name != "DefaultPreprocessor":  # another one may resample by its own rule
        return
    dataset = infer_dataset_class(str(preprocessed_directory))(str(preprocessed_directory), list(cases))
    for case in _sample_cases(cases, MAX_SCAN_SAMPLES):
        properties = load_case_properties(preprocessed_directory, case)
        spacing = np.take(properties["spacing"], plans.transpose_forward)
        planned = [None, *configuration.spacing][-len(spacing) :]  # 2D plans keep the distance between slices
        target_spacing = [new or old for new, old in zip(planned, spacing, strict=True)]
        cropped_shape = properties["shape_after_cropping_and_before_resampling"]
        expected = np.maximum(compute_new_shape(cropped_shape, spacing, target_spacing), 1).tolist()
        if (actual := list(dataset.load_case(case)[0].shape[1:])) != expected:
            raise InputError(
                f"{preprocessed_directory}: {case} has the shape {actual}, but spacing={configuration.spacing} in "
                f"{plans.plans_name} gives {expected}. The data was preprocessed for other plans: run "
                f"nnUNetv2_preprocess with -plans_name {plans.plans_name}."
            )


def _sample_cases(cases: Sequence[str], max_count: int = MAX_PROPERTY_SAMPLES) -> list[str]:
    """At most `max_count` cases, evenly spaced in sorted order."""
    return sorted(cases)[:: -(-len(cases) // max_count)]
