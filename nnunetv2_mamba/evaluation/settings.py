"""User settings and their defaults. `--help` shows them, so this module imports no numerical library."""

import math
from dataclasses import dataclass
from itertools import pairwise

from nnunetv2_mamba.utils.errors import InputError

DEGRADATIONS = ("noise", "motion", "masking")
SURFACE_TOLERANCE_MM = 2.0  # the default for normalised surface Dice


@dataclass(frozen=True)
class LesionRules:
    """The criteria of lesion-level scores.

    Attributes:
        iou_threshold: A lesion is detected if its IoU with a predicted component exceeds this.
        size_edges_cm3: The boundaries between size classes, in ascending order.
    """

    iou_threshold: float = 0.5
    size_edges_cm3: tuple[float, ...] = (5.0, 20.0)

    def __post_init__(self) -> None:
        if not 0 <= self.iou_threshold < 1:
            raise InputError(f"the IoU threshold must be at least 0 and below 1, not {self.iou_threshold}")
        edges = self.size_edges_cm3
        if not edges or not all(low < high for low, high in pairwise([0, *edges, math.inf])):
            raise InputError(f"lesion sizes must be positive and ascending, not {list(edges)}")

    @property
    def size_names(self) -> list[str]:
        """The name of each size class, such as "5 to 20 cm3"."""
        edges = self.size_edges_cm3
        inner_names = [f"{low:g} to {high:g} cm3" for low, high in pairwise(edges)]
        return [f"under {edges[0]:g} cm3", *inner_names, f"over {edges[-1]:g} cm3"]

    def get_size_class(self, volume_cm3: float) -> int:
        """Classify a lesion by volume.

        Args:
            volume_cm3: The lesion's volume.

        Returns:
            An index into `size_names`. A boundary belongs to the larger class, except the last: the "over 20" class
            of Prompt-Mamba-AF excludes 20.
        """
        volume = float(f"{volume_cm3:.6g}")  # headers store spacings as float32
        *inner_edges, last_edge = self.size_edges_cm3
        return sum(volume >= edge for edge in inner_edges) + (volume > last_edge)


@dataclass(frozen=True)
class Objective:
    """What `calibrate` optimises.

    Attributes:
        iou_threshold: As in `LesionRules`.
        max_false_positives: Maximise lesion recall with at most this many per scan. None maximises lesion F1.
    """

    iou_threshold: float = LesionRules.iou_threshold
    max_false_positives: float | None = None

    def __post_init__(self) -> None:
        LesionRules(self.iou_threshold)  # validates it
        if self.max_false_positives is not None and not 0 <= self.max_false_positives < math.inf:
            raise InputError(f"false positives per scan must be finite and at least 0, not {self.max_false_positives}")


@dataclass(frozen=True)
class Degradation:
    """The strengths of `perturb`. Prompt-Mamba-AF specifies only `sigma`.

    Attributes:
        seed: The seed of the noise and of the boxes' positions.
        sigma: The standard deviation of the noise, as a fraction of the intensity range.
        window: The intensity range. By default, each scan's 0.5th to 99.5th percentile.
        motion_mm: The length of the motion blur.
        boxes: The number of masked boxes.
        box_side: The side of a box, as a fraction of the scan's size along that axis.
    """

    seed: int = 0
    sigma: float = 0.1
    window: tuple[float, float] | None = None
    motion_mm: float = 10.0
    boxes: int = 8
    box_side: float = 0.2

    def __post_init__(self) -> None:
        for name, is_valid, expected in [
            ("seed", self.seed >= 0, "0 or more"),
            ("sigma", 0 < self.sigma <= 10, "above 0 and at most 10"),
            ("window", not self.window or 0 < self.window[1] - self.window[0] < math.inf, "LOW below HIGH"),
            ("motion_mm", 0 < self.motion_mm <= 200, "above 0 and at most 200"),
            ("boxes", 1 <= self.boxes <= 1000, "from 1 to 1000"),
            ("box_side", 0 < self.box_side < 1, "between 0 and 1"),
        ]:
            if not is_valid:
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)}")
