"""Hands our readers and resampling to nnU-Net's predictors.

nnU-Net finds readers only in its own package. A predictor does, however, pass its PlansManager to the trainer's
`build_network_architecture`, and later asks that object for the reader. So that one object becomes a `PredictionPlans`.
The workers of streaming prediction rebuild a stock PlansManager, and therefore read with nnU-Net's reader.
"""

import functools
from collections.abc import Callable
from typing import Any

from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunetv2_mamba.inference.readers import CheckedReader, VolumeReader
from nnunetv2_mamba.inference.resizing import PredictionConfiguration
from nnunetv2_mamba.planning.intensities import ChannelExpectation, get_channel_expectations
from nnunetv2_mamba.planning.orientation import RAS_READERS, STORED_ORDER_READERS, get_model_orientation
from nnunetv2_mamba.planning.saved_plans import PROMPT_KEY, get_architecture


class PredictionPlans(PlansManager):
    """A model's plans, with a reader that validates and reorients scans."""

    channels: list[ChannelExpectation]

    @property
    def image_reader_writer_class(self) -> Callable[[], BaseReaderWriter]:
        stock_reader = super().image_reader_writer_class()
        if self.plans["image_reader_writer"] in (*STORED_ORDER_READERS, *RAS_READERS):
            return functools.partial(VolumeReader, stock_reader, self.channels, get_model_orientation(self.plans))
        return functools.partial(CheckedReader, stock_reader, self.channels)

    def get_label_manager(self, dataset_json: dict[str, Any], **options: Any) -> LabelManager:
        """Also restore the prompt's entries in `dataset_json`, which the predictor saves beside its masks.

        `nnUNetv2_hub package` removes them, and without them `evaluate` would not mark oracle prompts.
        """
        dataset_json.update(self.plans.get(PROMPT_KEY, {}))
        return super().get_label_manager(dataset_json, **options)


def attach_scan_reader(plans_manager: PlansManager, configuration_manager: ConfigurationManager) -> None:
    """Turn a predictor's `plans_manager` into a `PredictionPlans`, and its configuration likewise, in place.

    Args:
        plans_manager: A trained model's saved plans.
        configuration_manager: The model's configuration.
    """
    architecture = get_architecture(configuration_manager.configuration)
    # On the predictor's copy only. The hub's model card names the network class that it finds here.
    configuration_manager.configuration["architecture"] = architecture
    channel_names = architecture["arch_kwargs"]["channel_names"]
    schemes = configuration_manager.normalization_schemes
    plans_manager.__class__, configuration_manager.__class__ = PredictionPlans, PredictionConfiguration
    plans_manager.channels = get_channel_expectations(plans_manager.plans, schemes, channel_names)
