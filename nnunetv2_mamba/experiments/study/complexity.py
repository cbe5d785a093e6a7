"""A network's parameters, and its floating-point operations per patch."""

import copy
import math
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from nnunetv2_mamba.networks.base import SegmentationNetwork
from nnunetv2_mamba.ops.selective_scan import operator  # noqa: F401 (registers scan_forward)
from nnunetv2_mamba.utils.modules import unwrap_module

# Per token, channel and state: delta * A, its exponential, and the three multiply-adds of the state and the output.
SCAN_FLOPS_PER_STATE = 7


def measure_complexity(trainer: Any) -> tuple[int, int | None]:
    """Count the parameters, and trace one prediction on the meta device.

    Args:
        trainer: An initialised trainer.

    Returns:
        The number of parameters, frozen ones included, and the FLOPs of the convolutions, matrix products and scans
        for one patch. A multiply-add counts as two. The FLOPs are None if the network needs real values to run.
    """
    trainer.set_deep_supervision_enabled(False)
    network = copy.deepcopy(unwrap_module(trainer.network)).to("meta").eval()
    trainer.set_deep_supervision_enabled(trainer.enable_deep_supervision)
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    image = torch.empty(1, trainer.num_input_channels, *trainer.configuration_manager.patch_size, device="meta")
    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.nnunetv2_mamba.scan_forward: _count_scan_flops})
    try:
        with torch.no_grad(), counter:
            network.requires_grad_(False)
            (network.segment if isinstance(network, SegmentationNetwork) else network)(image)
    except RuntimeError as error:
        trainer.print_to_log_file(f"The network's FLOPs cannot be counted: {error}")
        return parameter_count, None
    return parameter_count, counter.get_total_flops()


def _count_scan_flops(u_shape: torch.Size, _: torch.Size, a_shape: torch.Size, *arguments: Any, **options: Any) -> int:
    return SCAN_FLOPS_PER_STATE * math.prod(u_shape) * a_shape[1]
