"""Writes a new plans file: nnU-Net's plans, overridden by a preset and by individual settings."""

import contextlib
import hashlib
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_mamba.planning import sizing
from nnunetv2_mamba.planning.duration import estimate_training_seconds
from nnunetv2_mamba.planning.presets import Preset
from nnunetv2_mamba.planning.settings import get_plans_settings
from nnunetv2_mamba.training.base_trainer import MambaTrainer
from nnunetv2_mamba.training.nnunet_compat import count_preprocessed_cases
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json

USABLE_MEMORY_FRACTION, CUDA_CONTEXT_BYTES = 0.9, 2**30  # the rest: fragmentation, cuDNN's workspace
MAX_AXIS_VALUE = 4096
STOCK_EXPORT_RESAMPLING = {"is_seg": False, "order": 1, "order_z": 0, "force_separate_z": None}


@dataclass(frozen=True)
class PlannedConfiguration:
    """A configuration of the new plans. `traced_bytes` is None unless the preset has a memory budget."""

    name: str
    entry: sizing.Configuration
    is_preprocessed: bool
    traced_bytes: int | None
    estimated_seconds: dict[str, float]  # per reference device


@dataclass(frozen=True)
class Plan:
    """The result of `write_plans`."""

    path: Path
    dataset_number: int
    configurations: list[PlannedConfiguration]

    def list_next_commands(self, configuration: PlannedConfiguration, preset: Preset) -> list[list[str]]:
        """List the nnU-Net commands that preprocess if necessary, train fold 0, and predict."""
        number, name = str(self.dataset_number), configuration.name
        model = ["-tr", preset.trainer, "-p", self.path.stem, *(["-device", preset.device] if preset.device else [])]
        preprocess = ["nnUNetv2_preprocess", "-d", number, "-plans_name", self.path.stem, "-c", name]
        train = ["nnUNetv2_train", number, name, "0", *model]
        predict = ["nnUNetv2_predict", "-i", "SCANS", "-o", "MASKS", "-d", number, "-c", name, "-f", "0", *model]
        return [train, predict] if configuration.is_preprocessed else [preprocess, train, predict]


def write_plans(
    dataset: str,
    preset: Preset,
    overrides: Mapping[str, Any],
    configurations: Sequence[str] = ("3d_fullres",),
    source: str = "nnUNetPlans",
    name: str = "mambaPlans",
    overwrite: bool = False,
) -> Plan:
    """Write `name`.json beside the dataset's other plans.

    Args:
        dataset: A preprocessed dataset's number or name.
        preset: The settings and size limits to apply first.
        overrides: "mamba" settings that override the preset's, and optionally "spacing" and "patch_size".
        configurations: The configurations to change.
        source: The name of the plans to start from.
        name: The name of the new plans.
        overwrite: Whether to replace plans that this function wrote before.

    Returns:
        The new file, and the resulting configurations.
    """
    directory = locate_preprocessed_dataset(dataset)
    source_path, path = directory / f"{source}.json", directory / f"{name}.json"
    if not source_path.is_file():
        raise InputError(f"{source_path} does not exist. Run nnUNetv2_plan_and_preprocess first.")
    if not re.fullmatch(r"[^\W_]+([_.-][^\W_]+)*", name):  # nnU-Net splits directory names at "__"
        raise InputError(f"name={name!r} is invalid: use letters and digits, with single _ . or - between them.")
    if path.exists() and not (overwrite and "mamba_source" in json.loads(path.read_bytes())):
        raise InputError(f"{path} exists. Choose another --name, or pass --overwrite if this command wrote it.")

    plans = json.loads(source_path.read_bytes()) | {"plans_name": name, "mamba_source": source}
    if unknown := set(configurations) - set(plans["configurations"]):
        raise InputError(f"{source} has no configuration {min(unknown)}; it has {', '.join(plans['configurations'])}.")
    # Resolved first, so that a change to one configuration does not affect those that inherit from it.
    manager = PlansManager(plans)
    plans["configurations"] = {
        key: manager.get_configuration(key).configuration | {"mamba": get_plans_settings(plans, key)}
        for key in plans["configurations"]
    }
    for entry in plans["configurations"].values():
        entry.pop("inherits_from", None)
    planned = [_apply_overrides(plans, key, preset, overrides, directory) for key in configurations]
    write_json(plans, path)
    return Plan(path, int(re.findall(r"\d+", directory.name)[0]), planned)


def locate_preprocessed_dataset(dataset: str) -> Path:
    if not nnUNet_preprocessed.is_set():
        raise InputError("The variable nnUNet_preprocessed is not set.")
    try:
        return Path(nnUNet_preprocessed, maybe_convert_to_dataset_name(dataset))
    except (RuntimeError, ValueError) as error:
        raise InputError(str(error)) from None


def find_trainer(name: str) -> type[MambaTrainer]:
    """Find one of our trainers, or a user's subclass, by name, as nnU-Net's commands do."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # nnU-Net prints each module that it searches
            trainer = recursive_find_trainer_class_by_name(name)
    except RuntimeError as error:
        raise InputError(str(error)) from None
    if not issubclass(trainer, MambaTrainer):
        raise InputError(f"{name} is not a PromptMambaTrainer, a CenterMambaSAMTrainer or a subclass of one.")
    return trainer


def _apply_overrides(
    plans: dict[str, Any], key: str, preset: Preset, overrides: Mapping[str, Any], directory: Path
) -> PlannedConfiguration:
    entry, overrides = plans["configurations"][key], dict(overrides)
    spacing, patch = (
        _validate_per_axis(overrides.pop(setting, None), setting, len(entry["spacing"]))
        for setting in ("spacing", "patch_size")
    )
    entry["mamba"] |= preset.mamba | overrides
    trainer = find_trainer(preset.trainer)
    settings = trainer.resolve_settings(plans, key)
    if fixed := {name for name in overrides if name in trainer.collect_fixed_settings()}:
        raise InputError(f"{preset.trainer} fixes {', '.join(sorted(fixed))}, so the override would have no effect.")
    dataset_json = json.loads((directory / "dataset.json").read_bytes())

    # The same interpolation, many times faster.
    if entry["resampling_fn_probabilities_kwargs"] == STOCK_EXPORT_RESAMPLING:
        entry["resampling_fn_probabilities"] = "resample_torch_fornnunet"
        entry["resampling_fn_probabilities_kwargs"] = {"is_seg": False, "force_separate_z": None}
    if spacing is None and preset.max_image_voxels:
        spacing = sizing.compute_coarser_spacing(entry, preset.max_image_voxels)
    if spacing is not None and spacing != entry["spacing"]:
        sizing.set_spacing(entry, spacing)
        # A hash of the preprocessing parameters, so that plans with the same spacing share one directory.
        parameters = [spacing, entry["data_identifier"], plans["foreground_intensity_properties_per_channel"]]
        entry["data_identifier"] += "_" + hashlib.sha256(json.dumps(parameters).encode()).hexdigest()[:8]
    if patch is not None:
        sizing.set_patch_size(entry, patch)
    elif preset.max_patch_voxels:
        sizing.fit_patch_size(entry, preset.max_patch_voxels)
    if preset.max_patch_voxels:
        patch_count = preset.max_patch_voxels // torch.Size(entry["patch_size"]).numel()
        entry["batch_size"] = min(entry["batch_size"], sizing.MIN_BATCH_SIZE * max(patch_count, 1))
    entry["batch_size"] = settings.batch_size or entry["batch_size"]

    def trace(batch_size: int) -> int:
        manager, configuration = PlansManager(plans), ConfigurationManager(entry)
        num_channels = determine_num_input_channels(manager, configuration, dataset_json)
        num_heads = manager.get_label_manager(dataset_json).num_segmentation_heads
        arguments = trainer.get_network_arguments(settings, configuration, dataset_json, num_channels)
        with torch.device("meta"):
            network = trainer.network_class(num_channels, num_heads, **arguments, deep_supervision=True)
        return sizing.trace_peak_bytes(network, num_channels, num_heads, batch_size, entry["patch_size"])

    traced_bytes, num_cases = None, dataset_json["numTraining"]
    if preset.gpu_memory_gb:
        budget_bytes = USABLE_MEMORY_FRACTION * preset.gpu_memory_gb * 1e9 - CUDA_CONTEXT_BYTES
        num_images = num_cases * (plans["original_median_shape_after_transp"][0] if len(entry["spacing"]) == 2 else 1)
        traced_bytes = sizing.fit_memory(
            entry, trace, budget_bytes, num_images, settings.batch_size, is_patch_size_fixed=patch is not None
        )
    is_preprocessed = count_preprocessed_cases(directory / entry["data_identifier"]) >= num_cases
    seconds = estimate_training_seconds(
        trainer.network_class.__name__, settings, entry["patch_size"], entry["batch_size"]
    )
    return PlannedConfiguration(key, entry, is_preprocessed, traced_bytes, seconds)


def _validate_per_axis(values: Any, name: str, num_axes: int) -> list[float] | None:
    is_valid = (
        isinstance(values, list)
        and len(values) == num_axes
        and all(isinstance(value, int | float) and 0 < value <= MAX_AXIS_VALUE for value in values)
    )
    if values is not None and not is_valid:
        raise InputError(f"{name} takes {num_axes} numbers above 0 and up to {MAX_AXIS_VALUE}, not {values!r}.")
    return values
