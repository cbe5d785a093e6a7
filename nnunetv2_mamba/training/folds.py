"""Guards a model directory: one process per fold, one network for all folds, and one split for a fold's lifetime."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_mamba.io.model_directory import (
    FOLD_RECORD_NAME,
    FoldRecord,
    list_differences,
    read_fold_record,
    write_fold_record,
)
from nnunetv2_mamba.planning.saved_plans import get_architecture
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json

MAX_REPORTED_DIFFERENCES = 20
# The values that determine a prediction. The others (batch size, schedule) may differ between folds.
_PLANS_KEYS = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")
_CONFIGURATION_KEY_PREFIXES = ("patch_size", "spacing", "normalization", "use_mask", "preprocessor", "resampling")
_FREE_ARGUMENTS = ("format_version", "recomputed_stages")
_DATASET_KEYS = ("labels", "regions_class_order", "channel_names", "prompt_channel", "prompt_is_oracle")


def find_checkpoints(fold_directory: Path) -> list[Path]:
    """List a fold's checkpoints, in either of nnU-Net's formats."""
    return sorted(path for path in fold_directory.glob("checkpoint_*") if path.suffix in (".pth", ".safetensors"))


def has_other_folds(fold_directory: Path) -> bool:
    """Test whether another fold of the same model has started, and so relies on the shared files."""
    others = set(fold_directory.parent.glob("fold_*")) - {fold_directory}
    return any((other / FOLD_RECORD_NAME).exists() or find_checkpoints(other) for other in others)


def lock_fold(fold_directory: Path) -> BaseFileLock:
    """Reserve a fold for this process, until the lock is released or the process ends.

    Args:
        fold_directory: An existing `fold_N` or `fold_all` directory.

    Returns:
        The acquired lock. It is re-entrant within a process.
    """
    lock = FileLock(fold_directory / ".lock", is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is training or validating {fold_directory}. Wait for it to end, or choose another fold."
        ) from None
    return lock


def select_model_values(plans: dict[str, Any], configuration: str, dataset_json: Mapping[str, Any]) -> dict[str, Any]:
    """Select the values that all folds of a model must share.

    Args:
        plans: A model's plans, including the network description.
        configuration: The name of the model's configuration.
        dataset_json: The model's dataset.json.

    Returns:
        The `plans` of a `FoldRecord`. They do not depend on the storage format.
    """
    resolved = PlansManager(plans).get_configuration(configuration).configuration
    architecture = get_architecture(resolved)
    return {
        **{key: plans.get(key) for key in _PLANS_KEYS},
        **{key: value for key, value in resolved.items() if key.startswith(_CONFIGURATION_KEY_PREFIXES)},
        **{key: dataset_json.get(key) for key in _DATASET_KEYS},
        "label_order": list(dataset_json["labels"]),  # the order of the region heads
        "network_class_name": architecture["network_class_name"],
        "network": {key: value for key, value in architecture["arch_kwargs"].items() if key not in _FREE_ARGUMENTS},
    }


def register_new_fold(
    fold_directory: Path, configuration: str, record: FoldRecord, shared_files: Mapping[str, dict[str, Any]]
) -> None:
    """Record a fold that has no checkpoint yet.

    Args:
        fold_directory: The fold's directory.
        configuration: The name of the model's configuration.
        record: The fold's cases and plans.
        shared_files: plans.json, dataset.json and the other files that all folds share, by name. They are written
            unless another fold relies on the existing ones, which must then agree with `record`.
    """
    model_directory = fold_directory.parent
    with FileLock(model_directory / ".lock"):
        if has_other_folds(fold_directory) and (model_directory / "plans.json").exists():
            _check_shared_plans(model_directory, configuration, record)
        else:
            for name, content in shared_files.items():
                write_json(content, model_directory / name)
        write_fold_record(record, fold_directory)


def check_existing_fold(fold_directory: Path, configuration: str, requested: FoldRecord) -> None:
    """Require that a fold with checkpoints is resumed or validated with the cases and plans it was trained on.

    Args:
        fold_directory: The fold's directory.
        configuration: The name of the model's configuration.
        requested: The cases and plans of this run.
    """
    if (fold_directory.parent / "plans.json").exists():
        _check_shared_plans(fold_directory.parent, configuration, requested)
    if saved := read_fold_record(fold_directory):
        _raise_for_differences(
            list_differences(saved, requested),
            f"{fold_directory} was trained with other cases or plans than this run has",
            f"Restore splits_final.json and the plans to the values in its {FOLD_RECORD_NAME}.",
        )
    elif (summary_path := fold_directory / "validation" / "summary.json").exists():
        # Format 1 has no record, but a finished validation shows which cases were held out.
        scores = json.loads(summary_path.read_bytes())["metric_per_case"]
        extension = json.loads((fold_directory.parent / "dataset.json").read_bytes())["file_ending"]
        validated = FoldRecord(
            training_cases=requested.training_cases,
            validation_cases=[Path(case["prediction_file"]).name.removesuffix(extension) for case in scores],
            plans=requested.plans,
        )
        _raise_for_differences(
            list_differences(validated, requested),
            f"{fold_directory} was validated on other cases than this run has",
            "Restore the splits_final.json that it was trained with.",
        )


def _check_shared_plans(model_directory: Path, configuration: str, requested: FoldRecord) -> None:
    plans, dataset_json = (json.loads((model_directory / name).read_bytes()) for name in ("plans.json", "dataset.json"))
    saved = requested.model_copy(update={"plans": select_model_values(plans, configuration, dataset_json)})
    _raise_for_differences(
        list_differences(saved, requested),
        f"The folds in {model_directory} share one plans.json, and this run differs from it",
        "Restore the saved values, train under another plans name (`nnUNetv2_mamba plan --name`), "
        "or move that directory to start a new model.",
    )


def _raise_for_differences(differences: list[str], problem: str, fix: str) -> None:
    if differences:
        raise InputError("\n  ".join([f"{problem}:", *differences[:MAX_REPORTED_DIFFERENCES]]) + f"\n{fix}")
