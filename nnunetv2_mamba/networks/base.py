"""What both networks share: the stored format's version, the checks on their input, and prediction by CUDA graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_mamba.layers import forms
from nnunetv2_mamba.utils.cuda_graphs import CudaGraphRunner
from nnunetv2_mamba.utils.errors import InputError

NUM_STAGES = 4  # of either encoder
FORMAT_VERSION = 2  # of the constructor arguments in plans.json and the weights' names in checkpoints
_NON_FINITE_MESSAGE = (
    "The scan has NaN or infinite voxels, which would give an empty mask. "
    "`nnUNetv2_mamba doctor DIRECTORY` names the files."
)


class SegmentationNetwork(nn.Module):
    decoder: nn.Module

    def __init__(
        self, input_channels: int, channel_names: Sequence[str] | None, num_axes: int, format_version: int
    ) -> None:
        super().__init__()
        if format_version > FORMAT_VERSION:
            raise InputError(
                f"This model is stored in format {format_version}, and this release reads formats up to "
                f"{FORMAT_VERSION}. Upgrade nnunetv2-mamba."
            )
        self.num_axes, self.input_channels = num_axes, input_channels
        self.channel_list = "".join(f"\n  {index:04d}: {name}" for index, name in enumerate(channel_names or ()))
        self._graph_runners: dict[str, CudaGraphRunner] = defaultdict(CudaGraphRunner)
        self._has_verified_forms = False

    def segment(self, image: Tensor) -> list[Tensor]:
        """The logits, and with deep supervision the other outputs after them."""
        raise NotImplementedError

    def set_recomputed_stages(self, num_stages: int) -> None:
        """Have the backward pass recompute the activations of the encoder's first stages, to save memory."""
        raise NotImplementedError

    def cast_frozen_weights(self, dtype: torch.dtype) -> None:
        """Store the frozen weights, if there are any, in autocast's `dtype`. The network then needs autocast."""

    def verify_gpu_forms(self, image: Tensor) -> None:
        """On the first call, compare the layers' GPU forms with their plain forms on one patch of `image`."""
        if self._has_verified_forms:
            return
        self._has_verified_forms, was_training = True, self.training
        with torch.no_grad():
            forms.verify_gpu_forms(lambda: self.eval().segment(image[:1])[0], image.device)
        self.train(was_training)
        torch.clear_autocast_cache()  # casts made without autograd must not serve a later pass

    def run_as_graph(self, method: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return `method(*inputs)` for a method of this network. Each has its own CUDA graph, where one applies."""
        cache_key = self._get_cache_key() if inputs[0].is_cuda else None
        if cache_key is None:
            return method(*inputs)
        return self._graph_runners[method.__name__](method, inputs, cache_key)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        self._check_shape(image)
        outputs = self.segment(image) if self.training else self._predict(image)  # training skips a non-finite step
        return outputs if self.decoder.deep_supervision else outputs[0]

    def _predict(self, image: Tensor) -> list[Tensor]:
        is_finite = image.sum(dtype=torch.float32).isfinite()
        if torch.compiler.is_compiling() or (image.is_cuda and torch.cuda.is_current_stream_capturing()):
            torch._assert_async(is_finite, _NON_FINITE_MESSAGE)
            return self.segment(image)
        if not image.is_cuda:
            _require_finite(is_finite)
            return self.segment(image)
        self.verify_gpu_forms(image)
        # The host waits for the flag only after it has queued this tile, so that the GPU never idles.
        is_finite = is_finite.to("cpu", non_blocking=True)
        flag_copied = torch.cuda.current_stream(image.device).record_event()
        outputs = self.run_as_graph(self.segment, [image])
        flag_copied.synchronize()
        _require_finite(is_finite)
        return outputs

    def _get_cache_key(self) -> tuple[object, ...] | None:
        """What a CUDA graph of a method depends on. None if a graph would skip autograd, hooks or dropout."""
        if not torch.is_inference_mode_enabled():
            return None
        addresses: list[int] = []
        modules: list[Any] = [self]
        for module in modules:  # several times faster than the recursive generator of `self.modules()`
            if module.training or module._forward_hooks or module._forward_pre_hooks:
                return None
            modules += [child for child in module._modules.values() if child is not None]
            tensors = (*module._parameters.values(), *module._buffers.values())
            addresses += [tensor.data_ptr() for tensor in tensors if tensor is not None]
        dtype = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return addresses, dtype, self.decoder.deep_supervision

    def _check_shape(self, image: Tensor) -> None:
        if image.ndim != self.num_axes + 2:
            raise InputError(f"Expected (batch, channels) and {self.num_axes} spatial axes, got {tuple(image.shape)}.")
        if image.shape[1] != self.input_channels:
            raise InputError(
                f"The scan has {image.shape[1]} channel(s), but this model expects {self.input_channels}."
                f"{self.channel_list}"
            )


def _require_finite(is_finite: Tensor) -> None:
    if not is_finite:
        raise InputError(_NON_FINITE_MESSAGE)
