"""nnU-Net 2.9's streaming predictor, for cases whose logits are too large to hold, as with a hundred classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import Tensor

from nnunetv2_mamba.training.nnunet_version import IS_NNUNET_2_8

MAX_LOGIT_BYTES = 2**31  # below this, `BatchedPredictor` holds the logits, and is faster
PlaneConsumer = Callable[[tuple[slice | int, ...], Tensor], None]  # takes a plane's index in (z, y, x), and its logits


class _PlaneWriter:
    """The interface of nnU-Net's `StreamingProbabilityWriter`."""

    def __init__(self, consume: PlaneConsumer) -> None:
        self._consume, self._axis = consume, 0

    def begin(self, axis: int) -> None:
        self._axis = axis

    def put(self, index: int, logits: Tensor) -> None:
        self._consume((*[slice(None)] * self._axis, index), logits)


def should_stream(predictor: nnUNetPredictor, data: Tensor) -> bool:
    """Whether the logits of preprocessed `data` exceed `MAX_LOGIT_BYTES`, and streaming gives the same mask."""
    num_bytes = predictor.label_manager.num_segmentation_heads * data[0].numel() * torch.half.itemsize
    if IS_NNUNET_2_8 or num_bytes <= MAX_LOGIT_BYTES:
        return False
    from nnunetv2.inference.predict_streaming import separate_z_rule

    return separate_z_rule(predictor.configuration_manager.resampling_fn_probabilities)[0]


def predict_streaming(
    predictor: nnUNetPredictor, data: Tensor, properties: dict[str, Any], consume: PlaneConsumer | None
) -> np.ndarray:
    """Predict preprocessed `data` with the network and weights of `predictor`.

    Args:
        predictor: An initialised predictor.
        data: (channels, z, y, x).
        properties: The case's properties after preprocessing.
        consume: Receives each plane of the resampled logits, which are still transposed and cropped.

    Returns:
        The labels, in the shape of the array that was preprocessed.
    """
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming

    streaming_predictor = nnUNetPredictorStreaming(
        use_mirroring=predictor.use_mirroring, device=predictor.device, quiet=True, expandable_segments=False
    )
    streaming_predictor.manual_initialization(
        predictor.network,
        predictor.plans_manager,
        predictor.configuration_manager,
        predictor.list_of_parameters,
        predictor.dataset_json,
        predictor.trainer_name,
        predictor.allowed_mirroring_axes,
    )
    predictor._loaded_parameters = None  # the shared network will hold another fold's weights
    writer = _PlaneWriter(consume) if consume else None
    return streaming_predictor._predict_and_export_streaming(data, properties, probability_writer=writer)
