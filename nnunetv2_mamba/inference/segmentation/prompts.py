"""Finds each case's organ masks for a model that was trained with prompts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.ground_truth import LabelFingerprint, index_ground_truth
from nnunetv2_mamba.datasets.in_sample import check_masks_held_out
from nnunetv2_mamba.datasets.organ_masks import OrganMask, list_mask_candidates, select_organ_masks
from nnunetv2_mamba.datasets.prompt_writer import make_prompt
from nnunetv2_mamba.inference.segmentation.inputs import InputCase, make_pseudonym
from nnunetv2_mamba.inference.segmentation.results import is_output_directory
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.utils.errors import InputError


@dataclass(frozen=True)
class CasePrompt:
    """The masks whose union is one case's organ, and the ground truth that they must not equal."""

    masks: Sequence[OrganMask]
    ground_truth: Sequence[LabelFingerprint]

    def make_channel(self, scan: sitk.Image) -> np.ndarray:
        """Make the prompt on the grid of `scan`."""
        return make_prompt(self.masks, scan, self.ground_truth)


class PromptFinder:
    """Resolves --masks, --organ and --oracle.

    Args:
        path: A directory as `add-prompts --masks` takes. For one case, also a file or a directory of structures.
        organs: The organ's values or structure names.
        is_oracle: Whether the masks may be ground truth.
        cases: All cases of the input.

    Raises:
        InputError: If `path` does not fit the cases, or a model that was trained on them predicted the masks.
    """

    def __init__(self, path: Path, organs: Sequence[str], is_oracle: bool, cases: Sequence[InputCase]) -> None:
        if not path.exists():
            raise InputError(f"{path}: --masks does not exist")
        if path.is_file() and len(cases) > 1:
            raise InputError(f"--masks is one file, but the input has {len(cases)} cases; give a directory of masks")
        self.path, self.organs, self.cases = path, organs, cases
        self.ground_truth = [] if is_oracle else self._check_leaks()

    def find_masks(self, case: InputCase) -> list[OrganMask]:
        """Find a case's masks, which are named after its input file or directory, or after its pseudonym."""
        if self.path.is_file():
            return select_organ_masks([self.path], self.organs)
        is_unique = sum(other.source_name == case.source_name for other in self.cases) == 1
        names = [make_pseudonym(case), *([case.source_name] if is_unique else [])]
        for candidates in filter(None, list_mask_candidates(self.path, names).values()):
            if is_output_directory(self.path):  # there, the directory beside a case's mask has its lesions
                candidates = [path for path in candidates if path.is_file()] or candidates
            return select_organ_masks(candidates, self.organs)
        structures = list_mask_candidates(self.path, self.organs).values()
        if len(self.cases) == 1 and self.organs and all(structures) and not self.organs[0].isdecimal():
            return [mask for candidates in structures for mask in select_organ_masks(candidates, ())]
        raise InputError(
            f"{self.path}: --masks has no file or directory for this case; name it {names[0]}"
            + (", or after the case's input" if is_unique else "")
        )

    def _check_leaks(self) -> list[LabelFingerprint]:
        """Reject in-sample predictions, and return the ground truth that no mask may equal, once for all cases."""
        scans: dict[str, Path] = {}
        paths = []
        for case in self.cases:
            with suppress(InputError, OSError):  # reported when the case is segmented
                files = [source for source in case.sources[:1] if isinstance(source, Path)]
                for path in [*files, *(mask.path for mask in self.find_masks(case))]:
                    read_header(path)
                    paths.append(path)
                scans |= {make_pseudonym(case): path for path in files}
        check_masks_held_out(self.path if self.path.is_dir() else self.path.parent, scans, None, num_workers=1)
        return index_ground_truth([], paths, num_workers=1)
