"""The presets of `nnUNetv2_mamba plan`, which are the JSON files in plans/."""

import json
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

_PRESET_DIRECTORY = resources.files("nnunetv2_mamba.plans")


@dataclass(frozen=True)
class Preset:
    """A preset file: "mamba" settings, and the limits from which spacing, patch size and batch size follow."""

    description: str = ""
    trainer: str = "PromptMambaTrainer"
    mamba: dict[str, Any] = field(default_factory=dict)
    max_image_voxels: int | None = None  # the spacing is increased until the median image has this many voxels
    max_patch_voxels: int | None = None
    gpu_memory_gb: float | None = None
    device: str | None = None  # for the -device option of the suggested commands


def list_preset_names() -> list[str]:
    """List the installed presets, sorted."""
    return sorted(
        file.name.removesuffix(".json") for file in _PRESET_DIRECTORY.iterdir() if file.name.endswith(".json")
    )


def load_preset(name: str) -> Preset:
    """Read the preset that `name`, one of `list_preset_names()`, refers to."""
    return Preset(**json.loads((_PRESET_DIRECTORY / f"{name}.json").read_bytes()))
