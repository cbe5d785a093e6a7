"""nnU-Net's three root directories with tiny phantoms, and helpers that run its commands and our trainers on them."""

import copy
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunetv2_mamba.datasets.phantoms import write_phantoms
from nnunetv2_mamba.experiments.installation import find_nnunet_command
from nnunetv2_mamba.training.nnunet_version import CHECKPOINT_EXTENSION, IS_NNUNET_2_8
from tests.tiny import SETTINGS, save_random_sam2

TRAINERS = ["PromptMambaTrainer", "CenterMambaSAMTrainer"]
ROOT_VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")
SHAPE = (8, 32, 32)
FINAL_CHECKPOINT = f"checkpoint_final{CHECKPOINT_EXTENSION}"
STORED_DIRECTORY = Path(__file__).parent / "stored"


requires_nnunet_2_9 = pytest.mark.skipif(IS_NNUNET_2_8, reason="requires nnU-Net 2.9")


def run_command(command, *arguments, expect_failure=False, **environment):
    num_workers = "0" if command == "nnUNetv2_train" else "1"  # nnU-Net 2.8's planner fails on 0
    # On a CPU, nnU-Net starts one torch thread per counted core, which would compete with the other test process.
    result = subprocess.run(
        [find_nnunet_command(command), *map(str, arguments)],
        env=os.environ | {"nnUNet_n_proc_DA": num_workers, "PYTHON_CPU_COUNT": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert bool(result.returncode) == expect_failure, result.stdout[-4000:]
    return result.stdout


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def rewrite_image(path, change, destination=None):
    image = sitk.ReadImage(path)
    changed = sitk.GetImageFromArray(change(sitk.GetArrayFromImage(image)))
    changed.CopyInformation(image)
    sitk.WriteImage(changed, destination or path)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def read_saved_architecture(model_directory, configuration="3d_fullres"):
    plans = json.loads(Path(model_directory, "plans.json").read_text())
    return plans["configurations"][configuration]["mamba_architecture"]


def load_predictor(model_directory, fold=0):
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_directory), [fold])
    return predictor


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


class Workspace:
    """Dataset 1 is plain; 2 has regions and an ignore label; 3 has a prompt channel."""

    def __init__(self, root):
        self.root = root
        self.backbone = root / "backbone"
        save_random_sam2(self.backbone)
        self.settings = SETTINGS | {"backbone": str(self.backbone)}
        self.settings |= {"num_epochs": 2, "iterations_per_epoch": 2, "val_iterations_per_epoch": 1}

    def get_raw_directory(self, number=1):
        return self.root / "nnUNet_raw" / f"Dataset00{number}_Tiny"

    def get_preprocessed_directory(self, number=1):
        return self.root / "nnUNet_preprocessed" / self.get_raw_directory(number).name

    def get_model_directory(self, trainer, configuration="3d_fullres", number=1, plans="tiny"):
        return Path(
            os.environ["nnUNet_results"], self.get_raw_directory(number).name, f"{trainer}__{plans}__{configuration}"
        )

    def prepare_dataset(self, number):
        raw = self.get_raw_directory(number)
        if raw.exists():
            return
        write_phantoms(raw, 5, 1, SHAPE)
        for labels in raw.glob("labelsT?/*"):
            if number == 2 and labels.parent.name == "labelsTr":
                rewrite_image(labels, lambda array: np.where(np.arange(32) < 8, 3, array).astype(np.uint8))
            if number == 3:
                prompt = raw / labels.parent.name.replace("labels", "images") / labels.name.replace(".", "_0001.", 1)
                rewrite_image(labels, lambda array: (array > 0).astype(np.uint8), prompt)
        extras = {
            2: {
                "labels": {"background": 0, "organ": [1, 2], "lesion": 2, "ignore": 3},
                "regions_class_order": [1, 2],
            },
            3: {"channel_names": {"0": "CT", "1": "noNorm"}, "prompt_channel": 1, "prompt_is_oracle": True},
        }
        edit_json(raw / "dataset.json", lambda content: content.update(extras.get(number, {})))
        configurations = ["3d_fullres", "2d"] if number == 1 else ["3d_fullres"]
        run_command("nnUNetv2_plan_and_preprocess", "-d", number, "-c", *configurations, "-np", 1, "-npfp", 1)

    def isolate(self, directory, monkeypatch):
        """Return a workspace with a private copy of dataset 1, for a test that changes it."""
        self.prepare_dataset(1)
        isolated = copy.copy(self)
        isolated.root = directory
        shutil.copytree(self.get_raw_directory(), isolated.get_raw_directory())
        shutil.copytree(self.get_preprocessed_directory(), isolated.get_preprocessed_directory())
        for variable in ROOT_VARIABLES:
            monkeypatch.setenv(variable, str(directory / variable))
        return isolated

    def write_plans(self, number=1, name="tiny", source="nnUNetPlans", entry=None, **settings):
        self.prepare_dataset(number)
        plans = json.loads((self.get_preprocessed_directory(number) / f"{source}.json").read_text()) | {
            "plans_name": name
        }
        for configuration in plans["configurations"].values():
            configuration.update({"mamba": self.settings | settings, "batch_size": 2} | (entry or {}))
        (self.get_preprocessed_directory(number) / f"{name}.json").write_text(json.dumps(plans))

    def create_trainer(self, name, fold=0, configuration="3d_fullres", number=1, resume=False, **settings):
        """Create a trainer as nnUNetv2_train does."""
        self.write_plans(number, **settings)
        trainer = get_trainer_from_args(str(number), configuration, fold, name, "tiny", resume, torch.device("cpu"))
        trainer.logger.plot_progress_png = lambda _: None  # plotting takes longer than a tiny epoch
        maybe_load_checkpoint(trainer, resume, False)
        return trainer
