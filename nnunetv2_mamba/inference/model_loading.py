"""Loads a trained model's directory into a predictor, with errors that name the file or argument."""

import contextlib
import io
import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from safetensors import SafetensorError

from nnunetv2_mamba.inference.resizing import PredictionConfiguration
from nnunetv2_mamba.inference.tiling import BatchedPredictor
from nnunetv2_mamba.io.model_directory import find_folds
from nnunetv2_mamba.planning.saved_plans import get_architecture
from nnunetv2_mamba.training.nnunet_version import read_checkpoint
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json

CHECKPOINT_EXTENSIONS = (".safetensors", ".pth")
# These trainers build exactly the network that the saved plans describe. A user's, with any other suffix, may not.
OWN_TRAINER_PATTERN = re.compile(r"(PromptMambaTrainer|CenterMambaSAMTrainer)(_paper|_SV|_\d+epochs?)?")
_LOADING_ERRORS = (OSError, EOFError, KeyError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError)


class _ImageOnlyConfiguration(PredictionConfiguration):
    """Skips the resampling of the mask of non-zero voxels, which nnU-Net 2.8 makes and nothing reads."""

    @property
    def resampling_fn_seg(self) -> Callable[..., Any]:
        return lambda mask, *_: mask


def load_predictor(
    model_directory: Path,
    folds: Sequence[int | str] | None,
    checkpoint: str,
    device: str | torch.device | None,
    use_mirroring: bool,
) -> tuple[BatchedPredictor, list[int | str]]:
    """Load a model. `ScanPredictor` describes the arguments.

    Returns:
        The predictor, and the folds that it averages.
    """
    selected_device, checkpoints = _select_device(device), _find_checkpoints(model_directory, folds, checkpoint)
    with contextlib.redirect_stdout(io.StringIO()):  # nnU-Net prints where it searches for the trainer
        predictor = BatchedPredictor(use_mirroring=use_mirroring, device=selected_device)
        try:
            _initialize_predictor(predictor, model_directory, checkpoints)
        except InputError:
            raise
        except _LOADING_ERRORS as error:
            raise InputError(f"{model_directory} cannot be loaded: {type(error).__name__}: {error}") from error
    predictor.configuration_manager = _ImageOnlyConfiguration(predictor.configuration_manager.configuration)
    return predictor, list(checkpoints)


def _initialize_predictor(predictor: BatchedPredictor, directory: Path, checkpoints: dict[int | str, Path]) -> None:
    """nnU-Net finds a trainer by importing all of them, which takes seconds. Our own models need none."""
    plans = read_json(directory / "plans.json", dict[str, Any], "a trained model's plans")
    first_path, *other_paths = checkpoints.values()
    first = read_checkpoint(first_path)
    plans_manager, dataset_json = PlansManager(plans), read_json(directory / "dataset.json", dict[str, Any])
    configuration = plans_manager.get_configuration(first["init_args"]["configuration"])
    if previous_stage := configuration.previous_stage_name:
        raise InputError(
            f"{directory} is the last stage of a cascade, and needs the masks of {previous_stage!r}. "
            "Use nnUNetv2_predict with -prev_stage_predictions."
        )
    if not OWN_TRAINER_PATTERN.fullmatch(first["trainer_name"]):
        predictor.initialize_from_trained_model_folder(str(directory), list(checkpoints), first_path.name)
        return
    architecture = get_architecture(configuration.configuration)
    network = get_network_from_plans(
        architecture["network_class_name"],
        architecture["arch_kwargs"],
        architecture["_kw_requires_import"],
        determine_num_input_channels(plans_manager, configuration, dataset_json),
        plans_manager.get_label_manager(dataset_json).num_segmentation_heads,
        deep_supervision=False,
    )
    network.load_state_dict(first["network_weights"])  # fails here, not at the first case, if they do not fit
    weights = [checkpoint["network_weights"] for checkpoint in (first, *map(read_checkpoint, other_paths))]
    trainer_name, mirror_axes = first["trainer_name"], first["inference_allowed_mirroring_axes"]
    predictor.manual_initialization(
        network, plans_manager, configuration, weights, dataset_json, trainer_name, mirror_axes
    )


def _select_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        device_count = torch.get_device_module(device).device_count()
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}; expected cpu, cuda, cuda:N or mps.") from None
    if (device.index or 0) >= device_count:
        raise InputError(f"The device {device} is unavailable: PyTorch finds {device_count} of type {device.type}.")
    return device


def _find_checkpoints(
    model_directory: Path, folds: Sequence[int | str] | None, checkpoint: str
) -> dict[int | str, Path]:
    """The checkpoint file of each selected fold. Like nnU-Net 2.9, it accepts a name with the other extension."""
    stem = Path(checkpoint).stem if checkpoint.endswith(CHECKPOINT_EXTENSIONS) else checkpoint
    names = [checkpoint, *(stem + extension for extension in CHECKPOINT_EXTENSIONS)]
    available: dict[int | str, Path] = {}
    candidates: list[int | str] = [*find_folds(model_directory), "all"]
    for fold in candidates:
        paths = [model_directory / f"fold_{fold}" / name for name in names]
        if path := next(filter(Path.is_file, paths), None):
            available[fold] = path
    requested: list[int | str] = [int(fold) if str(fold).isdecimal() else fold for fold in folds or ()]
    selected = requested or [fold for fold in available if fold != "all"] or list(available)
    if not selected or not set(selected) <= available.keys():
        raise InputError(
            f"{model_directory}: the folds that have {stem} are {list(available) or 'none'}"
            + (f", but {requested} were requested." if requested else ". Finish the training, or name a checkpoint.")
        )
    return {fold: available[fold] for fold in selected}
