"""What differs in training between nnU-Net 2.8 and 2.9. `nnunet_version` has the checkpoint format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor

from nnunetv2_mamba.training.nnunet_version import IS_NNUNET_2_8
from nnunetv2_mamba.utils.atomic import write_atomically
from nnunetv2_mamba.utils.errors import InputError

if IS_NNUNET_2_8:

    class nnUNetTrainer_SV(nnUNetTrainer):
        """2.8 has no streaming validation. The trainers that derive from this class must still be importable."""

        def initialize(self) -> None:
            raise InputError(f"{type(self).__name__} uses streaming validation, which requires nnU-Net 2.9.")

else:
    from nnunetv2.training.nnUNetTrainer.variants.validation.nnUNetTrainer_streamingValidation import (  # type: ignore[no-redef]
        nnUNetTrainer_SV,  # noqa: F401
    )
    from nnunetv2.utilities.serialization import load_properties


def write_checkpoint(save_checkpoint: Callable[[str], None], path: str) -> None:
    """Call nnU-Net's `save_checkpoint` so that `path` is replaced atomically, which only 2.9 does itself."""
    if not IS_NNUNET_2_8:
        return save_checkpoint(path)
    with write_atomically(Path(path)) as temporary_path:
        save_checkpoint(str(temporary_path))


def convert_step_outputs(step_outputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give `on_train_epoch_end` what it expects from `train_step`: arrays in 2.8, and device tensors in 2.9."""
    if not IS_NNUNET_2_8:
        return step_outputs
    return [
        {key: value.cpu().numpy() if isinstance(value, Tensor) else value for key, value in outputs.items()}
        for outputs in step_outputs
    ]


def load_case_properties(directory: Path, case: str) -> dict[str, Any]:
    """Read a preprocessed case's properties: CASE.pkl in 2.8, and CASE_properties.json in 2.9."""
    return load_pickle(directory / f"{case}.pkl") if IS_NNUNET_2_8 else load_properties(str(directory / case))


def sample_crop_start(loader: Any, case: str, shape: Sequence[int], force_foreground: bool) -> list[int]:
    """Draw the first voxel of a crop with an `nnUNetDataLoader`. 2.8 keeps foreground locations in the properties."""
    if IS_NNUNET_2_8:
        return loader.get_bbox(shape, force_foreground, loader._data.load_case(case)[3]["class_locations"])[0]
    return loader.get_bbox(case, shape, force_foreground)[0]


def count_preprocessed_cases(directory: Path) -> int:
    """Count the cases whose properties this nnU-Net can read. 2.9 also reads those that 2.8 wrote."""
    patterns = ["*.pkl"] if IS_NNUNET_2_8 else ["*.pkl", "*_properties.json"]
    return max(len(list(directory.glob(pattern))) for pattern in patterns)
