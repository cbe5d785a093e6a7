"""nnU-Net's trainer with our settings, optimiser, data pipeline and training step."""

import contextlib
import copy
import datetime
import math
import statistics
from collections import ChainMap
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.training.data_augmentation.compute_initial_patch_size import get_patch_size
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor
from tqdm import tqdm

from nnunetv2_mamba.data.loader import PatchLoader
from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.data.verification import check_pipeline
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.networks.base import SegmentationNetwork
from nnunetv2_mamba.optim.muon import AdamWithMuon
from nnunetv2_mamba.optim.step import TrainingStep
from nnunetv2_mamba.planning.settings import Settings, get_plans_settings, parse_settings
from nnunetv2_mamba.training.host_transforms import adapt_transforms
from nnunetv2_mamba.training.loaders import build_loaders
from nnunetv2_mamba.training.nnunet_compat import convert_step_outputs
from nnunetv2_mamba.training.optimization import WarmupLRScheduler, build_optimizer
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.modules import unwrap_module
from nnunetv2_mamba.utils.seeding import seed_generators
from nnunetv2_mamba.utils.verification import passes_check, require_close

MINIMAL_MAX_ANGLE = math.radians(15)
COMPILED_LOSS_TOLERANCE = 0.1
NUM_TIMED_EPOCHS = 9  # the latest ones, whose median duration estimates the time left


class AcceleratedTrainer(nnUNetTrainer):
    """Settings come from `default_settings`, then the plans' "mamba" key, then `fixed_settings`."""

    default_settings: ClassVar[dict[str, Any]] = {}
    fixed_settings: ClassVar[dict[str, Any]] = {}  # merged along the class hierarchy
    enable_deep_supervision: bool
    network: Any
    loss: Any

    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008 (nnU-Net's signature)
    ) -> None:
        if device.type == "cuda" and not torch.cuda.is_available():
            raise InputError("PyTorch finds no CUDA GPU. To train on the CPU, pass `-device cpu`.")
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.settings = settings = self.resolve_settings(plans, configuration)
        self.num_epochs, self.initial_lr = settings.num_epochs, settings.learning_rate
        self.num_iterations_per_epoch = settings.iterations_per_epoch
        self.num_val_iterations_per_epoch = settings.val_iterations_per_epoch
        self.weight_decay = settings.weight_decay
        self.oversample_foreground_percent = settings.oversample_foreground
        for key, value in settings.select_non_null("batch_size", "batch_dice").items():
            self._set_configuration_value(key, value)
        labels = self.label_manager
        self.scheme = LabelScheme(labels.num_segmentation_heads, labels.has_regions, labels.ignore_label)
        self.prompt_channel = self._get_prompt_channel()
        self.training_step: TrainingStep | None = None
        self._has_verified_network = False
        self._progress_bar = tqdm(disable=True)
        self._epoch_steps: list[tuple[list[str], Tensor | None]] = []  # each step's cases, and whether it was skipped

    @classmethod
    def collect_fixed_settings(cls) -> dict[str, Any]:
        return dict(ChainMap(*(vars(ancestor).get("fixed_settings", {}) for ancestor in cls.__mro__)))

    @classmethod
    def resolve_settings(cls, plans: dict[str, Any], configuration: str) -> Settings:
        values = cls.default_settings | get_plans_settings(plans, configuration) | cls.collect_fixed_settings()
        return parse_settings(values)

    def _set_configuration_value(self, key: str, value: Any) -> None:
        self.configuration_manager.configuration[key] = value  # a cached copy of the plans' entry
        self.plans_manager.plans["configurations"][self.configuration_name][key] = copy.deepcopy(value)

    def initialize(self) -> None:
        # A subclass may have set nnU-Net's usual attributes after our constructor.
        self.settings = self.settings.model_copy(
            update={
                "num_epochs": self.num_epochs,
                "iterations_per_epoch": self.num_iterations_per_epoch,
                "learning_rate": self.initial_lr,
                "weight_decay": self.weight_decay,
                "auxiliary_weight": self.settings.auxiliary_weight * self.enable_deep_supervision,
            }
        )
        self.enable_deep_supervision = True  # to nnU-Net: outputs and targets are lists
        self._seed_generators()
        super().initialize()
        if self._do_i_compile():
            self.loss = torch.compile(self.loss)
        if isinstance(self.optimizer, AdamWithMuon):  # any other optimiser gets nnU-Net's step
            self.training_step = TrainingStep(self.optimizer, self.settings.cuda_graph and not self.is_ddp)

    def _seed_generators(self) -> None:
        """Each rank, and each resumption, gets its own random stream."""
        if self.settings.seed is not None:
            rank = torch.distributed.get_rank() if self.is_ddp else 0
            seed_generators(self.settings.seed, rank, self.current_epoch)

    @property
    def unwrapped_network(self) -> Any:
        """The network without the wrappers of DDP and torch.compile."""
        return unwrap_module(self.network)

    def _get_uncompiled_modules(self) -> tuple[Any, Any]:
        return self.unwrapped_network, unwrap_module(self.loss)

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, WarmupLRScheduler]:
        optimizer = build_optimizer(self.network, self.settings)
        return optimizer, WarmupLRScheduler(optimizer, self.settings)

    # Data

    def _get_prompt_channel(self) -> int | None:
        channel, schemes = self.dataset_json.get("prompt_channel"), self.configuration_manager.normalization_schemes
        usable = [index for index, scheme in enumerate(schemes) if scheme == "NoNormalization" and len(schemes) > 1]
        if channel is not None and channel not in usable:
            raise InputError(
                f'"prompt_channel" in dataset.json is {channel!r}. It must be the index of a channel named noNorm, '
                f"beside at least one image channel; the plans normalise the channels with {schemes}."
            )
        return channel

    def build_loss_targets(self) -> LossTargets:
        return LossTargets(self.scheme)

    def _get_deep_supervision_scales(self) -> None:
        """The losses take full-size targets."""

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, ...]:
        angles, in_plane, crop_size, mirror_axes = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        if self.settings.augmentation == "minimal":
            patch_size, angles = self.configuration_manager.patch_size, (-MINIMAL_MAX_ANGLE, MINIMAL_MAX_ANGLE)
            crop_size = get_patch_size(patch_size, angles, angles, angles, (0.85, 1.25))
            crop_size[0] = patch_size[0] if in_plane else crop_size[0]
            mirror_axes = self.inference_allowed_mirroring_axes = None
        return angles, in_plane, crop_size, mirror_axes

    def get_dataloaders(self) -> tuple[Any, Any]:
        """The device pipeline, unless a subclass brings transforms of its own: those need nnU-Net's loader."""
        self._seed_generators()
        has_custom_transforms = any(
            getattr(type(self), name) is not getattr(AcceleratedTrainer, name)
            for name in ("get_training_transforms", "get_validation_transforms")
        )
        if has_custom_transforms or self.settings.data_pipeline == "nnunet" or not self._verify_device_pipeline():
            self.print_to_log_file("Data pipeline: nnU-Net's, on the host")
            return super().get_dataloaders()
        loaders = build_loaders(self, self.settings, self.prompt_channel)
        store = loaders[0].store
        self.print_to_log_file(
            f"Data pipeline: on {self.device}, with {len(store.cache)} of {len(store.shapes)} training cases cached"
        )
        return loaders

    def _verify_device_pipeline(self) -> bool:
        device = self.device
        return device.type == "cpu" or passes_check("device data pipeline", device, lambda: check_pipeline(device))

    def get_training_transforms(self, *arguments: Any, **options: Any) -> ComposeTransforms:
        transforms = nnUNetTrainer.get_training_transforms(*arguments, **options)
        adapt_transforms(transforms.transforms, self.settings, self.prompt_channel)
        return transforms

    def _move_to_device(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        target = batch["target"][0] if isinstance(batch["target"], list) else batch["target"]
        return batch["data"].to(self.device, non_blocking=True), target.to(self.device, non_blocking=True)

    # Training

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.training_step is not None and isinstance(self.unwrapped_network, SegmentationNetwork):
            self.unwrapped_network.cast_frozen_weights(self.training_step.dtype)

    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self._epoch_steps.clear()
        self._log_time_left()
        is_hidden = None if self.local_rank == 0 else True  # None: shown on a terminal only
        self._progress_bar = tqdm(total=self.num_iterations_per_epoch, unit="step", leave=False, disable=is_hidden)

    def _log_time_left(self) -> None:
        starts = self.logger.get_checkpoint()["epoch_start_timestamps"][1:]  # epoch 0 includes compilation
        if len(starts) > 1:
            epoch_seconds = statistics.median(np.diff(starts[-NUM_TIMED_EPOCHS - 1 :]))
            seconds = round(epoch_seconds * (self.num_epochs - self.current_epoch))
            self.print_to_log_file(f"Estimated time left: {datetime.timedelta(seconds=seconds)}")

    def train_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        self.lr_scheduler.step(self.current_epoch + len(self._epoch_steps) / self.num_iterations_per_epoch)
        (image, target), make_targets = self._move_to_device(batch), self.build_loss_targets()
        if not self._has_verified_network:
            self._verify_network(image, make_targets(target))
        if self.training_step is None:
            outputs, was_skipped = super().train_step({"data": image, "target": make_targets(target)}), None
        else:
            loss, was_skipped = self.training_step(self.network, self.loss, image, make_targets, target)
            outputs = {"loss": loss}
        self._epoch_steps.append((list(batch.get("keys", ())), was_skipped))
        self._progress_bar.update()
        if self.device.type == "cpu":  # a GPU is only read at the end of the epoch
            self._stop_if_diverged()
        return outputs

    def _verify_network(self, image: Tensor, targets: list[Tensor]) -> None:
        """Check the GPU forms and compile both passes. Continue uncompiled if that fails or changes the loss."""
        self._has_verified_network, step, network = True, self.training_step, self.unwrapped_network
        if image.is_cuda and isinstance(network, SegmentationNetwork):
            with torch.autocast("cuda"):
                network.verify_gpu_forms(image)
        if step is None or self.is_ddp or self.network is network:  # DDP's ranks could decide differently
            return
        uncompiled_modules = self._get_uncompiled_modules()
        with torch.no_grad():
            expected = step.compute_loss(*uncompiled_modules, image, targets)

        def compare_losses() -> None:
            actual = step.compute_loss(self.network, self.loss, image, targets)
            actual.backward()
            require_close("the loss", actual.detach(), expected, COMPILED_LOSS_TOLERANCE)

        if expected.isfinite() and not passes_check("compiled network", self.device, compare_losses):
            self.network, self.loss = uncompiled_modules

    def on_train_epoch_end(self, train_outputs: list[dict[str, Any]]) -> None:
        self.check_recent_steps()
        self._progress_bar.close()
        super().on_train_epoch_end(convert_step_outputs(train_outputs))

    def check_recent_steps(self) -> None:
        """Log the steps skipped since the last call, and raise FloatingPointError if the run has diverged."""
        self._stop_if_diverged()
        self._log_skipped_steps()
        self._epoch_steps.clear()

    def _log_skipped_steps(self) -> None:
        if skipped := [cases for cases, was_skipped in self._epoch_steps if was_skipped]:
            names = format_truncated_list({case for cases in skipped for case in cases}, 20)
            self.print_to_log_file(f"Skipped {len(skipped)} step(s) with a non-finite loss or gradient, on {names}")

    def _stop_if_diverged(self) -> None:
        if self.training_step is not None and self.training_step.has_diverged():
            self._log_skipped_steps()
            raise FloatingPointError(
                "The loss or its gradients are persistently non-finite, so training stops; the checkpoints are intact. "
                "Look for NaN voxels with `nnUNetv2_mamba doctor DATASET`, or lower learning_rate, then pass --c."
            )

    def on_train_end(self) -> None:
        """Also frees the device memory of training, before the final validation."""
        super().on_train_end()
        for loader in (self.dataloader_train, self.dataloader_val):
            if isinstance(loader, PatchLoader):
                loader.store.close()
        if self.training_step is not None and self.training_step.graph_runner is not None:
            self.optimizer.zero_grad()
            self.training_step.graph_runner.reset()

    # Validation

    @contextlib.contextmanager
    def _use_uncompiled_modules(self) -> Iterator[None]:
        """The network replays its own CUDA graph for prediction, which needs no second compilation."""
        modules = self.network, self.loss
        self.network, self.loss = self._get_uncompiled_modules()
        try:
            yield
        finally:
            self.network, self.loss = modules

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        image, target = self._move_to_device(batch)
        with self._use_uncompiled_modules(), torch.inference_mode():
            return super().validation_step(batch | {"data": image, "target": self.build_loss_targets()(target)})

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        with (
            contextlib.nullcontext() if self.is_ddp else self._use_uncompiled_modules()
        ):  # nnU-Net expects DDP's wrapper
            super().perform_actual_validation(save_probabilities)
