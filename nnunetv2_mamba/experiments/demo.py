"""Plans and trains on synthetic phantoms through nnU-Net's commands, then segments and scores unseen ones."""

import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

import SimpleITK as sitk
import torch

from nnunetv2_mamba.datasets.phantoms import LABELS, SPACING, write_phantoms
from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.overlay import draw_overlay
from nnunetv2_mamba.evaluation.summary import Summary
from nnunetv2_mamba.experiments.installation import find_nnunet_command
from nnunetv2_mamba.utils.errors import InputError

NUM_TRAINING_CASES, NUM_TEST_CASES = 20, 4
SCHEDULE = ["num_epochs=2", "iterations_per_epoch=100", "val_iterations_per_epoch=5"]


def run_demo(output_directory: Path, trainer: str, log_command: Callable[[str], None]) -> Summary:
    """Run the demo.

    Args:
        output_directory: A new or empty directory. It receives predictions/, evaluation/, overlay.png and demo.log.
        trainer: The trainer's name.
        log_command: Receives each command line before it runs.

    Returns:
        The scores on the test phantoms.
    """
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty; name a new directory for the demo")
    output_directory = output_directory.resolve()
    paths = {name: str(output_directory / name) for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")}
    dataset, masks, log_path = (
        output_directory / "nnUNet_raw" / "Dataset001_Phantoms",
        output_directory / "predictions",
        output_directory / "demo.log",
    )
    write_phantoms(dataset, NUM_TRAINING_CASES, NUM_TEST_CASES)

    def run_command(command: str, *arguments: str, num_workers: int = 1) -> None:
        log_command(f"$ {shlex.join([command, *arguments])}")
        environment = os.environ | paths | {"nnUNet_n_proc_DA": str(num_workers), "nnUNet_def_n_proc": "1"}
        environment["nnUNet_compile"] = "false"  # compilation would take longer than this training
        with log_path.open("a") as output:  # progress bars and errors go to stderr, so they stay on the terminal
            exit_status = subprocess.call(
                [find_nnunet_command(command) or command, *arguments], env=environment, stdout=output
            )
        if exit_status:
            raise ChildProcessError(f"{command} failed; the rest of its output is in {log_path}")

    has_gpu = torch.cuda.is_available()
    options = ["-tr", trainer, "-p", "mambaPlans", "-device", "cuda" if has_gpu else "cpu"]
    run_command("nnUNetv2_plan_and_preprocess", "-d", "1", "-c", "3d_fullres", "-npfp", "1", "-np", "1")
    run_command("nnUNetv2_mamba", "plan", "1", "-tr", trainer, "--set", *SCHEDULE)
    run_command("nnUNetv2_train", "1", "3d_fullres", "0", *options, num_workers=2 if has_gpu else 0)
    model = Path(paths["nnUNet_results"], dataset.name, f"{trainer}__mambaPlans__3d_fullres")
    run_command("nnUNetv2_mamba", "segment", str(model), str(dataset / "imagesTs"), "-o", str(masks), "--keep-names")

    case = min(masks.glob("*.nii.gz")).name
    files = (dataset / "imagesTs" / case.replace(".", "_0000.", 1), dataset / "labelsTs" / case, masks / case)
    image, reference, prediction = (sitk.GetArrayFromImage(sitk.ReadImage(file)) for file in files)
    overlay = draw_overlay(image, reference == LABELS["lesion"], prediction == LABELS["lesion"], SPACING)
    (output_directory / "overlay.png").write_bytes(overlay)
    return evaluate(
        dataset / "labelsTs", masks, output_directory / "evaluation", images=dataset / "imagesTs", workers=1
    )
