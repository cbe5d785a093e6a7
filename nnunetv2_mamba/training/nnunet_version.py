"""nnU-Net's version and checkpoint format. Unlike `nnunet_compat`, this imports no trainer, which takes seconds."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch

IS_NNUNET_2_8 = importlib.metadata.version("nnunetv2").startswith("2.8.")
CHECKPOINT_EXTENSION = ".pth" if IS_NNUNET_2_8 else ".safetensors"
PREDICTION_KEYS = ("network_weights", "trainer_name", "init_args", "inference_allowed_mirroring_axes")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read at least the `PREDICTION_KEYS` of a checkpoint, as the installed nnU-Net's predictor does."""
    if IS_NNUNET_2_8:
        return torch.load(path, "cpu", weights_only=False)
    from nnunetv2.utilities.checkpoints import load_checkpoint_file

    return load_checkpoint_file(str(path), keys=PREDICTION_KEYS)
