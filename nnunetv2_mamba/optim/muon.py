"""Adam, with Muon's orthogonalised updates for the narrow matrices.

`torch.optim.Muon` takes no convolutions, needs bfloat16, and cannot skip a step without a host synchronisation.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from nnunetv2_mamba.utils.devices import supports_bfloat16

MIN_WIDTH, DEFAULT_MAX_WIDTH = 8, 128  # of a matrix's shorter side
DEFAULT_FACTOR, DEFAULT_WEIGHT_DECAY = 8.0, 0.1
MOMENTUM = 0.9
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
ADAM_UPDATE_RMS = 0.2  # relative to the learning rate, as in torch.optim.Muon's match_rms_adamw
# A language model's best learning rate falls with about the cube root of the run's length (arXiv:2409.19913).
# Muon's was tuned on short runs, so it decays likewise from this step on.
DECAY_START_STEP = 2000
GPU_ROW_MULTIPLE = 64


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Keep the singular vectors of (batch, rows <= columns) and move the singular values near 1, in `dtype`."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrices = nn.functional.normalize(matrices, dim=(1, 2)).to(dtype)  # type: ignore[arg-type]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices


class BatchedOrthogonalizer:
    """Orthogonalises concatenated, flattened matrices of many shapes in a few batches.

    Zero padding changes no singular vector. A GPU is bound by kernel launches, so there similar shapes share a batch.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> None:
        self.dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float32
        batches = defaultdict(list)
        for index, shape in enumerate(shapes):
            row_count, column_count = sorted(shape)
            if device.type == "cpu":
                batches[row_count, column_count].append(index)
            else:
                batches[math.ceil(row_count / GPU_ROW_MULTIPLE) * GPU_ROW_MULTIPLE, 0].append(index)
        self.batch_shapes = []
        positions, offset = {}, 0  # per matrix, the position of each element in the padded batches
        for (row_count, _), indices in batches.items():
            column_count = math.ceil(max(max(shapes[index]) for index in indices) / 8) * 8  # for tensor cores
            self.batch_shapes.append((len(indices), row_count, column_count))
            for index in indices:
                rows, columns = (torch.arange(size, device=device) for size in sorted(shapes[index]))
                grid = offset + rows[:, None] * column_count + columns
                positions[index] = (grid.T if shapes[index][0] > shapes[index][1] else grid).flatten()
                offset += row_count * column_count
        self.positions = torch.cat([positions[index] for index in range(len(shapes))])
        self.scales = torch.cat(
            [torch.full((math.prod(shape),), ADAM_UPDATE_RMS * max(shape) ** 0.5, device=device) for shape in shapes]
        )

    def __call__(self, elements: Tensor) -> Tensor:
        """(elements,) -> the same shape, with each matrix orthogonalised and scaled to the RMS of Adam's update."""
        sizes = [math.prod(shape) for shape in self.batch_shapes]
        padded = elements.new_zeros(sum(sizes)).index_copy_(0, self.positions, elements)
        batches = (part.view(shape) for part, shape in zip(padded.split(sizes), self.batch_shapes, strict=True))
        return _concatenate([orthogonalize(batch, self.dtype) for batch in batches])[self.positions] * self.scales


class AdamWithMuon(torch.optim.Adam):
    """Adam or AdamW, with Muon for part of the weights. A step never synchronises with the host.

    Only the weights of linear layers and convolutions decay: not A_log, D, norms, biases or embeddings. Muon's
    settings are stored in the first parameter group, so a resumed run continues with those of its checkpoint.

    Args:
        network: The module whose trainable parameters are optimised.
        muon_factor: Muon's learning rate over Adam's. 0 disables Muon.
        muon_weight_decay: The decoupled weight decay of Muon's matrices.
        muon_max_width: Muon takes weights with 8 <= min(shape) <= muon_max_width as matrices, except `seg_layers`.
        **options: Passed to `torch.optim.Adam`.
    """

    def __init__(
        self,
        network: nn.Module,
        muon_factor: float = DEFAULT_FACTOR,
        muon_weight_decay: float = DEFAULT_WEIGHT_DECAY,
        muon_max_width: int = DEFAULT_MAX_WIDTH,
        **options: Any,
    ) -> None:
        trainable = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
        matrices = {name: weight for name, weight in trainable.items() if name.endswith(".weight") and weight.ndim > 1}
        indices = [
            index
            for index, (name, weight) in enumerate(matrices.items())
            if muon_factor and MIN_WIDTH <= min(weight.flatten(1).shape) <= muon_max_width and "seg_layers." not in name
        ]
        muon = {"muon_batches": [indices], "muon_factor": muon_factor, "muon_decay": muon_weight_decay}
        others = [weight for name, weight in trainable.items() if name not in matrices]
        groups = [{"params": list(matrices.values()), **muon}, {"params": others, "weight_decay": 0.0}]
        super().__init__(groups, fused=True, **options)  # type: ignore[arg-type]
        self._step_supports_amp_scaling = False  # a GradScaler must unscale and skip by itself
        self._orthogonalizers: dict[tuple[tuple[int, int], ...], BatchedOrthogonalizer] = {}

    def get_learning_rates(self) -> Tensor:
        """The learning rate of each parameter group, (groups,), on the parameters' device."""
        device = self.param_groups[0]["params"][0].device
        return torch.stack([torch.full((), group["lr"], device=device) for group in self.param_groups])

    @torch.no_grad()
    def step(  # type: ignore[override]
        self, learning_rates: Tensor | None = None, grad_scale: Tensor | None = None, found_inf: Tensor | None = None
    ) -> None:
        """Update the parameters. The arguments are float32 device tensors, so that a CUDA graph can vary them.

        Args:
            learning_rates: (groups,). Defaults to `get_learning_rates()`.
            grad_scale: A scalar that divides the gradients.
            found_inf: A scalar. If it is 1, neither the parameters nor the optimiser's state change.
        """
        learning_rates = self.get_learning_rates() if learning_rates is None else learning_rates
        grad_scale = learning_rates.new_ones(()) if grad_scale is None else grad_scale
        found_inf = learning_rates.new_zeros(()) if found_inf is None else found_inf
        for group, learning_rate in zip(self.param_groups, learning_rates, strict=True):
            muon_indices = {index for indices in group.get("muon_batches", ()) for index in indices}
            for uses_muon, update in ((True, self._update_with_muon), (False, self._update_with_adam)):
                weights = [
                    weight
                    for index, weight in enumerate(group["params"])
                    if weight.grad is not None and (index in muon_indices) == uses_muon
                ]
                if weights:
                    update(weights, group, learning_rate, grad_scale, found_inf)

    def _get_state(self, weights: list[Tensor], *buffer_names: str) -> list[list[Tensor]]:
        """The step counts of `weights`, then one list per buffer name. All start at zero."""
        for weight in weights:
            if not self.state[weight]:
                buffers = {name: torch.zeros_like(weight) for name in buffer_names}
                self.state[weight].update(step=weight.new_zeros((), dtype=torch.float32), **buffers)
        return [[self.state[weight][name] for weight in weights] for name in ("step", *buffer_names)]

    def _update_with_adam(
        self, weights: list[Any], group: dict[str, Any], learning_rate: Tensor, grad_scale: Tensor, found_inf: Tensor
    ) -> None:
        steps, means, variances = self._get_state(weights, "exp_avg", "exp_avg_sq")
        adam(
            weights, [weight.grad for weight in weights], means, variances, [], steps,
            fused=True, grad_scale=grad_scale, found_inf=found_inf, lr=learning_rate, amsgrad=False, maximize=False,
            beta1=group["betas"][0], beta2=group["betas"][1],
            **{key: group[key] for key in ("eps", "weight_decay", "decoupled_weight_decay")},
        )  # fmt: skip

    def _update_with_muon(
        self, weights: list[Any], group: dict[str, Any], learning_rate: Tensor, grad_scale: Tensor, found_inf: Tensor
    ) -> None:
        shapes = tuple((len(weight), weight.numel() // len(weight)) for weight in weights)
        if shapes not in self._orthogonalizers:
            self._orthogonalizers[shapes] = BatchedOrthogonalizer(shapes, weights[0].device)
        steps, momenta = self._get_state(weights, "momentum")
        torch._foreach_add_(steps, [1 - found_inf] * len(steps))
        learning_rate = learning_rate * group["muon_factor"] * (DECAY_START_STEP / steps[0]).clamp_max(1) ** (1 / 3)

        gradient = _concatenate([weight.grad for weight in weights]) / grad_scale
        momentum, values = _concatenate(momenta), _concatenate(weights)
        new_momentum = momentum.lerp(gradient, 1 - MOMENTUM)
        update = self._orthogonalizers[shapes](gradient.lerp(new_momentum, MOMENTUM))  # Nesterov
        new_values = values - learning_rate * update.add_(values, alpha=group["muon_decay"])
        for tensors, old, new in ((momenta, momentum, new_momentum), (weights, values, new_values)):
            parts = torch.where(found_inf > 0, old, new).split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
