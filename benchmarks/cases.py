"""Our networks and nnU-Net's, each with the loss, optimiser and precision of its trainer, on random data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn

from benchmarks.plans import Plan
from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss, PromptMambaLoss
from nnunetv2_mamba.networks import CenterMambaSAM, PromptMambaAF
from nnunetv2_mamba.optim.muon import AdamWithMuon
from nnunetv2_mamba.optim.step import MAX_GRADIENT_NORM, TrainingStep
from nnunetv2_mamba.planning.geometry import compute_centermamba_geometry, compute_prompt_mamba_geometry
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.utils.memory import PeakMemoryTracker

PEER, OWN_NETWORKS = "nnU-Net", ("Prompt-Mamba-AF", "CenterMamba-SAM")
HIERA_TINY = {"model_type": "sam2_hiera_det_model"}  # transformers' defaults; random weights take the same time
RESENC_BLOCKS = (1, 3, 4, 6, 6, 6)
Model = tuple[Any, Any, Callable[[Tensor], list[Tensor]]]  # the network, the loss, and the labels -> loss targets


def build_unet(plan: Plan, residual: bool) -> Model:
    stages, is_3d = len(plan.strides), len(plan.patch) == 3
    network = (ResidualEncoderUNet if residual else PlainConvUNet)(
        1, stages, [min(32 << stage, 320 if is_3d else 512) for stage in range(stages)],
        nn.Conv3d if is_3d else nn.Conv2d, plan.kernels, plan.strides, RESENC_BLOCKS[:stages] if residual else 2,
        plan.num_classes, 1 if residual else 2, conv_bias=True, nonlin=nn.LeakyReLU, nonlin_kwargs={"inplace": True},
        norm_op=nn.InstanceNorm3d if is_3d else nn.InstanceNorm2d, norm_op_kwargs={"affine": True},
    )  # fmt: skip
    dice_options = {"batch_dice": False, "smooth": 1e-5, "do_bg": False, "ddp": False}
    loss = DC_and_CE_loss(dice_options, {}, dice_class=MemoryEfficientSoftDiceLoss)
    slices = [[slice(None, None, step) for step in steps] for steps in np.cumprod(plan.strides, 0)[:-1].tolist()]
    weights = [0.5**level for level in range(stages - 2)] + [0]
    return (
        network,
        DeepSupervisionWrapper(loss, weights),
        lambda labels: [labels[:, :, *each].clone() for each in slices],
    )


def get_loss_options(scheme: LabelScheme) -> dict[str, Any]:
    return {"batch_dice": True, "lesion_weight": Settings().resolve_lesion_weight(scheme.num_foreground_heads)}


def build_prompt_mamba(plan: Plan) -> Model:
    geometry = compute_prompt_mamba_geometry(plan.patch, plan.spacing, plan.strides, plan.kernels)
    network, scheme = PromptMambaAF(1, plan.num_classes, **geometry, mamba_norm=True), LabelScheme(plan.num_classes)
    loss = PromptMambaLoss(
        scheme, network.token_stride, True, list(range(1, plan.num_classes)), **get_loss_options(scheme)
    )
    return network, loss, LossTargets(scheme, plan.spacing)


def build_centermamba(plan: Plan) -> Model:
    geometry = compute_centermamba_geometry(plan.patch, plan.spacing, plan.kernels)
    network, scheme = CenterMambaSAM(1, plan.num_classes, HIERA_TINY, **geometry), LabelScheme(plan.num_classes)
    return network, CenterMambaLoss(scheme, **get_loss_options(scheme)), LossTargets(scheme)


NETWORKS: dict[str, Callable[[Plan], Model]] = {
    PEER: functools.partial(build_unet, residual=False),
    "ResEnc-M": functools.partial(build_unet, residual=True),
    OWN_NETWORKS[0]: build_prompt_mamba,
    OWN_NETWORKS[1]: build_centermamba,
}


class BenchmarkCase:
    """One network, ready to predict a patch or to take a training step. `step_options` go to our `TrainingStep`."""

    def __init__(
        self, name: str, plan: Plan, device: torch.device, compiled: bool = False, **step_options: Any
    ) -> None:
        network, self.loss, self.make_targets = NETWORKS[name](plan)
        self.network, self.device = network.to(device), device
        self.training_network: Any = torch.compile(network) if compiled else network
        self.images = torch.randn(plan.batch_size, 1, *plan.patch, device=device)
        self.labels = torch.randint_like(self.images, plan.num_classes, dtype=torch.int16)
        self.training_step: TrainingStep | None = None
        self.optimizer: Any
        if name in OWN_NETWORKS:
            self.loss = torch.compile(self.loss) if compiled else self.loss
            self.optimizer = AdamWithMuon(network, weight_decay=0.01, decoupled_weight_decay=True)
            self.training_step = TrainingStep(self.optimizer, **step_options)
            network.cast_frozen_weights(self.training_step.dtype)
        else:
            self.loss.loss = torch.compile(self.loss.loss) if compiled else self.loss.loss
            is_cuda = device.type == "cuda"
            self.optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.99, 0, 3e-5, nesterov=True, fused=is_cuda)
            self.scaler = torch.amp.GradScaler(device.type, 1.0, enabled=is_cuda)  # a skipped step would seem faster
            self.targets = self.make_targets(self.labels)  # nnU-Net makes them in its loader

    def predict(self) -> None:
        if self.network.training:
            self.network.eval().decoder.deep_supervision = False
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            self.network(self.images[:1])

    def train(self) -> None:
        if not self.network.decoder.deep_supervision:
            self.network.train().decoder.deep_supervision = True
        if self.training_step is not None:
            self.training_step(self.training_network, self.loss, self.images, self.make_targets, self.labels)
            return
        self.optimizer.zero_grad()  # from here on as in nnUNetTrainer.train_step
        with torch.autocast(self.device.type, enabled=self.device.type == "cuda"):
            loss = self.loss(self.training_network(self.images), self.targets)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def measure_training_bytes(self) -> int:
        """The peak of the tensors in one step, with the weights and the optimiser's state. It is also the warm-up."""
        if self.device.type != "cuda":
            with PeakMemoryTracker() as memory:
                self.train()
            return memory.peak + sum(weight.nbytes for weight in self.network.parameters())
        self.train()  # cuDNN's search for kernels is no part of a step
        self.optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        self.train()  # ours is captured here, so the allocator still sees its tensors
        states = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        resident_bytes = sum(tensor.nbytes for tensor in [*self.network.parameters(), *states])
        return torch.cuda.max_memory_allocated() - initial_bytes + resident_bytes
