"""The trained model that is exported: its network, the metadata for a consumer, and predictions with either form."""

from pathlib import Path
from typing import Any

from torch import nn

from nnunetv2_mamba.inference.prediction import ScanPredictor
from nnunetv2_mamba.io.dataset_json import PromptsJson
from nnunetv2_mamba.networks.base import SegmentationNetwork
from nnunetv2_mamba.planning.orientation import get_model_orientation
from nnunetv2_mamba.planning.saved_plans import PROMPT_KEY
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.modules import unwrap_module

METADATA_FORMAT_VERSION = 1
# The metadata's name of each statistic that CTNormalization reads from the plans.
CT_STATISTICS = {"clip_min": "percentile_00_5", "clip_max": "percentile_99_5", "mean": "mean", "std": "std"}


class SourceModel(ScanPredictor):
    """One fold of one of our models, on the CPU and without mirroring.

    Attributes:
        network: The PyTorch network, in evaluation mode.
        patch_size: The plans' patch size.
        prompts: Which channel is a prompt, and whether it was an oracle in training.
    """

    def __init__(self, model_directory: Path, fold: int | str | None, checkpoint: str) -> None:
        folds = None if fold is None else [fold]
        super().__init__(model_directory, folds=folds, checkpoint=checkpoint, device="cpu", use_mirroring=False)
        if len(self.folds) > 1:
            raise InputError(f"{model_directory} has the folds {self.folds}, and a file holds one. Select it with -f.")
        network = unwrap_module(self._predictor.network)  # nnUNet_compile wraps it
        if not isinstance(network, SegmentationNetwork):
            raise InputError(
                f"{model_directory} has a {type(network).__name__}; export takes PromptMambaAF or CenterMambaSAM."
            )
        self.network = self._predictor.network = network.eval()
        self.patch_size: list[int] = list(self._predictor.configuration_manager.patch_size)
        self.prompts = PromptsJson(**self.dataset.model_dump() | self.plans.get(PROMPT_KEY, {}))

    def use_network(self, network: nn.Module) -> None:
        """Have `predict_case` call `network`, which has no state dict, in place of the PyTorch network."""
        self._predictor.network, self._predictor.list_of_parameters = network, [{}]

    def get_metadata(self) -> dict[str, Any]:
        """Get what a consumer needs, as JSON types. Keys are listed one by one: dataset.json may name patients."""
        label_manager = self._predictor.label_manager
        return {
            "format_version": METADATA_FORMAT_VERSION,
            "network": type(self.network).__name__,
            "orientation": get_model_orientation(self.plans),
            "transpose_forward": self.plans["transpose_forward"],
            "spacing": self._predictor.configuration_manager.spacing,
            "patch_size": self.patch_size,
            "channels": [self._describe_channel(index) for index in range(len(self.channels))],
            **self.prompts.model_dump(),
            "labels": {name: value for name, value in self.dataset.labels.items() if name != "ignore"},
            "activation": "sigmoid" if label_manager.has_regions else "softmax",
            "regions_class_order": label_manager.regions_class_order if label_manager.has_regions else None,
            "mirror_axes": list(self._predictor.allowed_mirroring_axes or ()),
        }

    def _describe_channel(self, index: int) -> dict[str, Any]:
        channel, use_mask = self.channels[index], self._predictor.configuration_manager.use_mask_for_norm[index]
        description = {"name": channel.name, "normalization": channel.normalization, "use_mask_for_norm": use_mask}
        if channel.normalization == "CTNormalization":
            statistics = self.plans["foreground_intensity_properties_per_channel"][str(index)]
            description |= {name: statistics[key] for name, key in CT_STATISTICS.items()}
        return description
