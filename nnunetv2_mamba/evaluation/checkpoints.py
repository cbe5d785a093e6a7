"""Identifies a fold's network weights. PyTorch and nnU-Net are imported on first use."""

import hashlib
from pathlib import Path
from typing import Any

from nnunetv2_mamba.utils.errors import InputError

FINAL_CHECKPOINT = "checkpoint_final"


def compute_weights_digest(fold_directory: Path, checkpoint_name: str = FINAL_CHECKPOINT) -> str:
    """Hash a checkpoint's network weights.

    The digest is the same after conversion to safetensors, and after `nnUNetv2_hub package`, which may round the
    weights to float16.

    Args:
        fold_directory: A `fold_N` or `fold_all` directory.
        checkpoint_name: The file name. Without an extension, it names either of nnU-Net's formats.

    Returns:
        The SHA-256 of the state dict's keys and values, in hexadecimal.
    """
    digest = hashlib.sha256()
    for key, tensor in sorted(_load_weights(fold_directory / checkpoint_name).items()):
        digest.update(key.encode())
        digest.update((tensor.half() if tensor.is_floating_point() else tensor).contiguous().numpy())
    return digest.hexdigest()


def _load_weights(path: Path) -> dict[str, Any]:
    """Load a state dict as the installed nnU-Net's predictor does."""
    from nnunetv2_mamba.training.nnunet_version import CHECKPOINT_EXTENSION, read_checkpoint

    if path.suffix not in (".pth", ".safetensors"):
        path = path.with_name(path.name + CHECKPOINT_EXTENSION)
    try:
        return read_checkpoint(path)["network_weights"]
    except FileNotFoundError:
        raise InputError(f"{path}: no such checkpoint") from None
