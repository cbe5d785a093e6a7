"""Runs an exported model in ONNX Runtime, and provides the inputs and timings that compare it with PyTorch."""

import functools
import statistics
import timeit
from collections.abc import Sequence

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.inference.export.graph import INPUT_NAME
from nnunetv2_mamba.layers.forms import force_gpu_forms

TIMED_CALL_COUNT = 3
TEST_BLOCK_COUNT = 4  # per axis of the piecewise constant test patch


class OnnxNetwork(nn.Module):
    """An exported model in place of a network. It runs on the CPU, with as many threads as PyTorch has."""

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Idle threads would otherwise spin, and take the cores from the PyTorch code between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def forward(self, image: Tensor) -> Tensor:
        outputs = [self.session.run(None, {INPUT_NAME: patch.contiguous().numpy()})[0] for patch in image.split(1)]
        return torch.cat([torch.from_numpy(output) for output in outputs])


def make_test_patches(channel_count: int, patch_size: Sequence[int]) -> Tensor:
    """Make (2, channel_count, *patch_size): white noise, and constant blocks like a scan's clipped or padded parts."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, channel_count, *patch_size, generator=generator)
    blocks = torch.randn(1, channel_count, *[TEST_BLOCK_COUNT] * len(patch_size), generator=generator)
    return torch.cat([noise, F.interpolate(blocks, tuple(patch_size))])


@torch.inference_mode()
def compute_logits(network: nn.Module, patches: Tensor) -> Tensor:
    """Run a network on one patch at a time, as nnU-Net's predictor does."""
    return torch.cat([network(patch) for patch in patches.split(1)])


def compute_reference_logits(network: nn.Module, patches: Tensor) -> Tensor:
    """Run a PyTorch network with accurate group statistics, so that a comparison shows the other side's error.

    With the channels last, PyTorch's CPU kernel for a group norm is off by up to 4e-3 on nearly constant patches.
    """
    with force_gpu_forms(["group_norm"]):
        return compute_logits(network, patches)


@torch.inference_mode()
def measure_patch_seconds(network: nn.Module, patch: Tensor) -> float:
    """Measure the median wall time of a network that has already run once."""
    return statistics.median(timeit.repeat(functools.partial(network, patch), number=1, repeat=TIMED_CALL_COUNT))
