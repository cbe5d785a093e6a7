"""One training step that never synchronises with the host, so that a single CUDA graph can hold it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnunetv2_mamba.optim.muon import AdamWithMuon
from nnunetv2_mamba.utils.cuda_graphs import CudaGraphRunner
from nnunetv2_mamba.utils.devices import forbid_synchronization, supports_bfloat16

MAX_GRADIENT_NORM = 12.0  # nnU-Net's
INITIAL_LOSS_SCALE, MIN_LOSS_SCALE, MAX_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL = 2.0**16, 1.0, 2.0**24, 200


class TrainingStep:
    """Forward pass, loss, backward pass, gradient clipping and optimiser.

    A step with a non-finite gradient is skipped and halves `loss_scale`, and 200 finite steps in a row double it.
    Only float16 multiplies the loss by it. In every precision, a scale below 1 marks a run that has diverged.

    Args:
        optimizer: Holds the parameters. Its groups' learning rates are read on every call.
        use_cuda_graph: Capture the step on a GPU, and replay it.
        dtype: The autocast dtype. Defaults to bfloat16 on a GPU that has it, float16 on other GPUs, and float32
            (no autocast) elsewhere.
    """

    def __init__(self, optimizer: AdamWithMuon, use_cuda_graph: bool = True, dtype: torch.dtype | None = None) -> None:
        self.optimizer = optimizer
        self.device = device = optimizer.param_groups[0]["params"][0].device
        gpu_dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float16
        self.dtype = dtype or (gpu_dtype if device.type == "cuda" else torch.float32)
        self.graph_runner = CudaGraphRunner(self._get_state) if use_cuda_graph and device.type == "cuda" else None
        self.loss_scale = torch.full((), INITIAL_LOSS_SCALE, device=device)
        self._finite_step_count = torch.zeros((), device=device)

    def __call__(
        self, network: nn.Module, loss: nn.Module, image: Tensor, make_targets: Callable[[Tensor], Any], labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Minimise `loss(network(image), make_targets(labels))`.

        Returns:
            Two scalars on the device: the loss, and 1 if the step was skipped, otherwise 0.
        """

        def run_step(image: Tensor, labels: Tensor, learning_rates: Tensor) -> list[Tensor]:
            # A synchronisation that reached the driver during capture would leave the CUDA generator unusable.
            is_capturing = image.is_cuda and torch.cuda.is_current_stream_capturing()
            with forbid_synchronization() if is_capturing else contextlib.nullcontext():
                self.optimizer.zero_grad()
                value = self.compute_loss(network, loss, image, make_targets(labels))
                scale = self.loss_scale if self.dtype == torch.float16 else torch.ones_like(self.loss_scale)
                (value * scale).backward()
                return [value.detach(), self._update_parameters(learning_rates, scale)]

        inputs = [image, labels, self.optimizer.get_learning_rates()]
        if self.graph_runner is None:
            value, was_skipped = run_step(*inputs)
        else:
            value, was_skipped = self.graph_runner(run_step, inputs, self._get_cache_key(network, loss))
        return value, was_skipped

    def compute_loss(self, network: nn.Module, loss: nn.Module, image: Tensor, targets: Any) -> Tensor:
        """The forward pass, under this step's autocast."""
        with torch.autocast("cuda" if image.is_cuda else "cpu", self.dtype, self.dtype != torch.float32):
            return loss(network(image), targets)

    def has_diverged(self) -> bool:
        """Whether non-finite steps persist. This synchronises with the host."""
        return bool(self.loss_scale < MIN_LOSS_SCALE)

    def _update_parameters(self, learning_rates: Tensor, scale: Tensor) -> Tensor:
        weights = (weight for group in self.optimizer.param_groups for weight in group["params"])
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        is_finite = norm.isfinite()  # the same on every DDP rank, because their gradients are
        found_inf = (~is_finite).float()
        # One division both unscales and clips.
        self.optimizer.step(learning_rates, torch.maximum(norm / MAX_GRADIENT_NORM, scale), found_inf)
        self._finite_step_count.add_(1).mul_(is_finite)
        growth = 1 + (self._finite_step_count % LOSS_SCALE_GROWTH_INTERVAL == 0)
        self.loss_scale.mul_(torch.where(is_finite, growth, 0.5)).clamp_(max=MAX_LOSS_SCALE)
        return found_inf

    def _get_state(self) -> list[Tensor]:
        """Every tensor that a step updates."""
        tensors = [tensor for weight, state in self.optimizer.state.items() for tensor in (weight, *state.values())]
        return [*tensors, self.loss_scale, self._finite_step_count]

    def _get_cache_key(self, network: nn.Module, loss: nn.Module) -> object:
        """The host-side values that a graph would freeze, and that a trainer may change between steps."""
        groups = self.optimizer.param_groups
        return (
            (network, network.training, loss, id(self.optimizer.state)),  # load_state_dict replaces the state
            [value for module in loss.modules() for value in vars(module).values() if isinstance(value, int | float)],
            [value for group in groups for key, value in group.items() if key not in ("params", "lr")],
            [weight.requires_grad for group in groups for weight in group["params"]],
        )
