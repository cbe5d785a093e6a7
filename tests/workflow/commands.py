"""nnU-Net's training and prediction commands, with the options that every workflow test needs."""

import os
import shutil
from pathlib import Path

from tests.workspace import compute_dice, read_voxels, run_command

# Enough for a tiny network to segment the organ of a phantom.
CONVERGING_SCHEDULE = {"num_epochs": 1, "iterations_per_epoch": 60, "learning_rate": 0.01}


def run_training(trainer, *options, number=1, configuration="3d_fullres", fold=0, **environment):
    model = ["-tr", trainer, "-p", "tiny", "-device", "cpu"]
    return run_command("nnUNetv2_train", number, configuration, fold, *model, *options, **environment)


def run_prediction(
    trainer,
    input_directory,
    output_directory,
    *options,
    command="nnUNetv2_predict",
    number=1,
    configuration="3d_fullres",
    folds=(0,),
    **environment,
):
    model = ["-d", number, "-c", configuration, "-f", *folds, "-tr", trainer, "-p", "tiny", "-device", "cpu"]
    files = ["-i", input_directory, "-o", output_directory, "-npp", 1, "-nps", 1, "--disable_tta"]
    return run_command(command, *model, *files, *options, **environment)


def read_masks(directory):
    masks = {path.name.removesuffix(".nii.gz"): read_voxels(path) for path in sorted(directory.glob("*.nii.gz"))}
    assert masks
    return masks


def install_stored_model(stored_model):
    """Copy a model from tests/stored to where nnU-Net's commands look for it."""
    destination = Path(os.environ["nnUNet_results"], "Dataset001_Tiny", f"{stored_model.name}__tiny__3d_fullres")
    return shutil.copytree(stored_model, destination)


def assert_segments_organ(mask_directory, label_directory):
    for case, mask in read_masks(mask_directory).items():
        dice = compute_dice(mask > 0, read_voxels(label_directory / f"{case}.nii.gz") > 0)
        assert dice > 0.7, f"{case}: Dice {dice:.2f}"
