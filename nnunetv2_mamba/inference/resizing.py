"""The resampling that a model's plans name, evaluated as matrix products. Results agree to float32 rounding."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy import ndimage
from torch import Tensor

from nnunetv2_mamba.ops.resample.separable import resize_in_slabs

SCIPY_FUNCTION, TORCH_FUNCTION = "resample_data_or_seg_to_shape", "resample_torch_fornnunet"
MAX_AXIS_SIZE = 2048  # the matrices are built dense, in time and memory that grow with its square
CPU = torch.device("cpu")


class SeparableResampler(functools.partial):
    """One of nnU-Net's resampling functions with the plans' keywords. Options without a matrix form call that function.

    It remains a `partial` of that function, which nnU-Net's streaming predictor inspects to choose its interpolation.
    """

    def __call__(  # type: ignore[override]
        self, data: np.ndarray | Tensor, new_shape: Sequence[int], *spacings: Sequence[float]
    ) -> np.ndarray | Tensor:
        """Resample (channels, z, y, x) to `new_shape`. `spacings` are the current and the new one."""
        if tuple(new_shape) == data.shape[1:] or not self._has_matrix_form(data.shape[1:], new_shape):
            return super().__call__(data, new_shape, *spacings)
        source = torch.as_tensor(data)
        result = torch.empty(len(source), *new_shape, dtype=self._get_result_dtype(source))
        for planes, slab in self.iterate_slabs(source, new_shape, spacings, CPU):
            result[:, planes] = slab
        return result if isinstance(data, Tensor) else result.numpy()

    def iterate_slabs(
        self, data: Tensor, new_shape: Sequence[int], spacings: Sequence[Sequence[float]], device: torch.device
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield the result of a call in slabs along z: each one's planes, and its values on `device`."""
        if not self._has_matrix_form(data.shape[1:], new_shape):
            yield slice(None), torch.as_tensor(super().__call__(data.cpu(), new_shape, *spacings)).to(device)
            return
        options, is_scipy = self._get_options(), self.func.__name__ == SCIPY_FUNCTION
        _, nearest_axis = determine_do_sep_z_and_axis(
            options["force_separate_z"], *spacings, options["separate_z_anisotropy_threshold"]
        )
        order = options["order"] if is_scipy else 1
        weights = [
            _compute_weights(old_size, int(new_size), 0 if axis == nearest_axis else order, is_scipy)
            for axis, (old_size, new_size) in enumerate(zip(data.shape[1:], new_shape, strict=True))
        ]
        bounds = _compute_bounds(data, weights, nearest_axis) if order > 1 else None
        for planes, slab in resize_in_slabs(data, weights, device):
            clipped = slab.clamp(*(bound[:, planes].to(slab) for bound in bounds)) if bounds else slab
            yield planes, clipped.to(self._get_result_dtype(data))

    def _get_result_dtype(self, data: Tensor) -> torch.dtype:
        """As nnU-Net's function. Rounding logits to float16 creates ties between classes, and so affects the mask."""
        return data.dtype if self.func.__name__ == SCIPY_FUNCTION else torch.float32

    def _get_options(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in inspect.signature(self).parameters.items()}

    def _has_matrix_form(self, old_shape: Sequence[int], new_shape: Sequence[int]) -> bool:
        if max(*old_shape, *new_shape) > MAX_AXIS_SIZE:
            return False
        options = self._get_options()
        if self.func.__name__ == SCIPY_FUNCTION:
            return not options["is_seg"] and options["order"] in (1, 3) and options["order_z"] == 0
        modes = options.get("mode"), options.get("aniso_axis_mode")
        return self.func.__name__ == TORCH_FUNCTION and not options["is_seg"] and modes == ("linear", "nearest-exact")


class PredictionConfiguration(ConfigurationManager):
    """A model's configuration, whose images and logits are resampled by `SeparableResampler`."""

    @property
    def resampling_fn_data(self) -> SeparableResampler:
        function = super().resampling_fn_data
        return SeparableResampler(function.func, **function.keywords)

    @property
    def resampling_fn_probabilities(self) -> SeparableResampler:
        function = super().resampling_fn_probabilities
        return SeparableResampler(function.func, **function.keywords)


def _compute_weights(old_size: int, new_size: int, order: int, is_scipy: bool) -> np.ndarray:
    """(new_size, old_size): the library's own response to each unit impulse, so that edges and ties match too."""
    if old_size == new_size:
        return np.eye(old_size)
    if not is_scipy:
        mode = "linear" if order else "nearest-exact"
        return F.interpolate(torch.eye(old_size)[None], new_size, mode=mode)[0].T.numpy()
    if order == 0:
        positions = old_size / new_size * (np.arange(new_size) + 0.5) - 0.5
        sources = ndimage.map_coordinates(np.arange(old_size), [positions], order=0, mode="nearest")
        return np.eye(old_size)[sources]
    return ndimage.zoom(np.eye(old_size), (new_size / old_size, 1), order=order, mode="nearest", grid_mode=True)


def _compute_bounds(data: Tensor, weights: Sequence[np.ndarray], nearest_axis: int | None) -> list[Tensor]:
    """scikit-image clips a spline's overshoot to the range of its input: a channel, or a slice along `nearest_axis`.

    Returns:
        The minimum and the maximum, with the result's depth, and broadcastable to its shape.
    """
    dims = [1 + axis for axis in range(3) if axis != nearest_axis]
    bounds = [data.amin(dims, keepdim=True), data.amax(dims, keepdim=True)]
    if nearest_axis is not None:
        sources = torch.from_numpy(weights[nearest_axis].argmax(axis=1)).to(data.device)
        bounds = [bound.index_select(1 + int(nearest_axis), sources) for bound in bounds]
    return [bound.expand(-1, len(weights[0]), -1, -1) for bound in bounds]
