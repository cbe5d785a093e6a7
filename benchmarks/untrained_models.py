"""Model directories with untrained weights, which predict as fast as trained ones."""

import copy
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.checkpoints import save_checkpoint_file
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_mamba.planning.saved_plans import ARCHITECTURE_KEY
from nnunetv2_mamba.training.base_trainer import MambaTrainer
from nnunetv2_mamba.utils.files import write_json

BACKGROUND_LOGIT = 100.0  # random weights would otherwise give thousands of lesions to report


def write_untrained_model(
    results_directory: Path,
    trainer_name: str,
    plans: dict[str, Any],
    dataset_json: dict[str, Any],
    configuration: str,
    num_folds: int = 1,
) -> Path:
    """Write what a training leaves for prediction. The model predicts only background.

    Returns:
        The model's directory, under `results_directory` as nnU-Net names it.
    """
    plans, trainer_class = copy.deepcopy(plans), recursive_find_trainer_class_by_name(trainer_name)
    channel_names = list(dataset_json["channel_names"].values())
    if issubclass(trainer_class, MambaTrainer):
        arguments = trainer_class.get_network_arguments(
            trainer_class.resolve_settings(plans, configuration),
            PlansManager(plans).get_configuration(configuration),
            dataset_json,
            len(channel_names),
        )
        plans["configurations"][configuration][ARCHITECTURE_KEY] = {
            "network_class_name": f"nnunetv2_mamba.networks.{trainer_class.network_class.__name__}",
            "arch_kwargs": arguments | {"channel_names": channel_names},
            "_kw_requires_import": [],
        }
    plans_manager = PlansManager(plans)
    label_manager = plans_manager.get_label_manager(dataset_json)
    configuration_manager = plans_manager.get_configuration(configuration)
    network = trainer_class.build_network_architecture(
        plans_manager, configuration_manager, len(channel_names), label_manager.num_segmentation_heads
    )
    with torch.no_grad():
        for layer in network.decoder.seg_layers:
            layer.bias[0 if label_manager.has_regions else 1 :] = -BACKGROUND_LOGIT
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": trainer_name,
        "init_args": {"configuration": configuration},
        "inference_allowed_mirroring_axes": tuple(range(len(configuration_manager.patch_size))),
    }
    directory = results_directory / plans["dataset_name"] / f"{trainer_name}__{plans['plans_name']}__{configuration}"
    for fold in range(num_folds):
        (directory / f"fold_{fold}").mkdir(parents=True)
        save_checkpoint_file(checkpoint, str(directory / f"fold_{fold}" / "checkpoint_final.safetensors"))
    write_json(plans, directory / "plans.json")
    write_json(dataset_json, directory / "dataset.json")
    return directory
