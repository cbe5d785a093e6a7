"""A rough training time, scaled from the measured steps in docs/speed.md. The training log has the real one."""

import math
from collections.abc import Sequence

from nnunetv2_mamba.planning.settings import Settings

# Seconds per training step and million voxels in the batch, with the default widths, on a 128³ patch.
REFERENCE_STEP_SECONDS = {
    "PromptMambaAF": {"an H200 without compilation": 0.010, "2 CPU cores": 1.5},
    "CenterMambaSAM": {"2 CPU cores": 7.8},
}
VALIDATION_COST = 1 / 3  # of a training step


def estimate_training_seconds(
    network_name: str, settings: Settings, patch_size: Sequence[int], batch_size: int
) -> dict[str, float]:
    """The time for one fold on each reference device. Empty for a network without measurements."""
    steps = settings.iterations_per_epoch + VALIDATION_COST * settings.val_iterations_per_epoch
    megavoxels = settings.num_epochs * steps * batch_size * math.prod(patch_size) / 1e6
    return {device: megavoxels * seconds for device, seconds in REFERENCE_STEP_SECONDS.get(network_name, {}).items()}


def format_duration(seconds: float) -> str:
    """In the largest unit of which there are at least two, so that the figure claims no false precision."""
    unit, unit_seconds = next(
        (each for each in (("days", 86400), ("hours", 3600)) if seconds >= 2 * each[1]), ("minutes", 60)
    )
    return f"{max(round(seconds / unit_seconds), 2)} {unit}"
