"""The Mamba mixer (Gu and Dao), with the second direction of Vision Mamba as an option."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.convolutions import TENSOR_CORE_ALIGNMENT
from nnunetv2_mamba.layers.forms import uses_gpu_form, uses_triton_kernel
from nnunetv2_mamba.ops import selective_scan

STEP_SIZE_RANGE = (1e-3, 1e-1)
HALF_PRECISION_HEADROOM = 256.0
NORM_EPSILON = 1e-6


class MambaMixer(nn.Module):
    """(batch, length, width) -> the same. Parameters have `mamba_ssm.Mamba`'s names and shapes.

    With `bidirectional`, a reverse scan with parameters of its own (suffix `_b`) is averaged in.
    With `normalize`, each token is scaled to an RMS of 1 before `out_proj`. The scan's output is a product of four
    learned projections of its input (u, B, C and z) and of the step size, so moderate growth of each compounds.
    """

    def __init__(
        self,
        width: int,
        state_size: int = 16,
        kernel_size: int = 4,
        expand: int = 2,
        bidirectional: bool = False,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        self.bidirectional, self.normalize = bidirectional, normalize
        sizes = (expand * width, state_size, kernel_size, math.ceil(width / 16))
        self.in_proj = nn.Linear(width, 2 * expand * width, bias=False)
        self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D = _make_direction_parameters(*sizes)
        if bidirectional:
            self.conv1d_b, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b = _make_direction_parameters(*sizes)
        self.out_proj = nn.Linear(expand * width, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        u, z = (F.linear(tokens, weight) for weight in self.in_proj.weight.chunk(2))  # each one contiguous
        y = _scan_direction(u, z, self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D, reverse=False)
        if self.bidirectional:
            y_b = _scan_direction(
                u, z, self.conv1d_b, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b, reverse=True
            )
            y = torch.lerp(y, y_b, 0.5)
        if self.normalize:
            return self.out_proj(F.rms_norm(y, y.shape[-1:], eps=NORM_EPSILON))
        if u.dtype != torch.float16:
            return self.out_proj(y)
        # Scan outputs can exceed float16's range. The projection is linear, so it commutes with a scale per token.
        scale = (y.detach().abs().amax(-1, keepdim=True) / HALF_PRECISION_HEADROOM).clamp_min(1)
        return self.out_proj((y / scale).half()) * scale


def _make_direction_parameters(
    channels: int, state_size: int, kernel_size: int, rank: int
) -> tuple[nn.Conv1d, nn.Linear, nn.Linear, nn.Parameter, nn.Parameter]:
    dt_proj = nn.Linear(rank, channels)
    step_size = torch.empty(channels).uniform_(*map(math.log, STEP_SIZE_RANGE)).exp()
    dt_proj.bias = nn.Parameter(step_size.expm1().log())  # the inverse of softplus
    return (
        nn.Conv1d(channels, channels, kernel_size, groups=channels),
        nn.Linear(channels, rank + 2 * state_size, bias=False),
        dt_proj,
        nn.Parameter(torch.arange(1.0, state_size + 1).log().repeat(channels, 1)),
        nn.Parameter(torch.ones(channels)),
    )


def _scan_direction(
    u: Tensor,
    z: Tensor,
    conv1d: nn.Conv1d,
    x_proj: nn.Linear,
    dt_proj: nn.Linear,
    A_log: Tensor,
    D: Tensor,
    reverse: bool,
) -> Tensor:
    u = _convolve_and_activate(u, conv1d, reverse)
    state_size = A_log.shape[1]
    x_weight, dt_weight = x_proj.weight, dt_proj.weight
    if uses_gpu_form("low_rank_projection", u) and (padding := -dt_proj.in_features % TENSOR_CORE_ALIGNMENT):
        x_weight, dt_weight = F.pad(x_weight, (0, 0, padding, 0)), F.pad(dt_weight, (padding, 0))
    low_rank_delta, B, C = F.linear(u, x_weight).split([dt_weight.shape[1], state_size, state_size], -1)
    delta = F.linear(low_rank_delta, dt_weight)
    u = u.float() if u.dtype == torch.float16 else u  # the output takes this type
    return selective_scan(u, delta, -A_log.float().exp(), B, C, D, z, dt_proj.bias, True, reverse)


def _convolve_and_activate(u: Tensor, conv1d: nn.Conv1d, reverse: bool) -> Tensor:
    if not uses_triton_kernel("causal_convolution", u):
        return F.silu(_convolve_causally(u, conv1d, reverse))
    from nnunetv2_mamba.ops.causal_convolution import triton_backend

    return triton_backend.convolve_and_activate(u, conv1d.weight, cast(Tensor, conv1d.bias), reverse)


def _convolve_causally(u: Tensor, conv1d: nn.Conv1d, reverse: bool) -> Tensor:
    padding, length = conv1d.kernel_size[0] - 1, u.shape[1]
    if uses_gpu_form("causal_convolution", u):  # shifted multiply-adds, which fuse with the SiLU
        padded, result = F.pad(u, (0, 0, 0, padding) if reverse else (0, 0, padding, 0)), cast(Tensor, conv1d.bias)
        for index, tap in enumerate(conv1d.weight[:, 0].unbind(1)):
            result = torch.addcmul(result, padded.narrow(1, padding - index if reverse else index, length), tap)
        return result.to(u.dtype)
    # As a channels-last 2D convolution, since the 1D one would transpose the sequence there and back.
    weight = conv1d.weight.flip(-1) if reverse else conv1d.weight
    result = F.conv2d(u[:, None].movedim(-1, 1), weight[:, :, None], conv1d.bias, 1, (0, padding), 1, conv1d.groups)
    return result.movedim(1, -1).squeeze(1).narrow(1, padding if reverse else 0, length)
