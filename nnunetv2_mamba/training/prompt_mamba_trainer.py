"""The trainer of Prompt-Mamba-AF."""

from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.losses.segmentation import PromptMambaLoss
from nnunetv2_mamba.networks import PromptMambaAF
from nnunetv2_mamba.planning.geometry import compute_prompt_mamba_geometry
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.training.base_trainer import MambaTrainer
from nnunetv2_mamba.utils.errors import InputError


class PromptMambaTrainer(MambaTrainer):
    """Trains `PromptMambaAF`. Subclass it and set `fixed_settings` for a variant."""

    network_class = PromptMambaAF

    @classmethod
    def get_network_arguments(
        cls,
        settings: Settings,
        configuration: ConfigurationManager,
        dataset_json: dict[str, Any],
        num_input_channels: int,
    ) -> dict[str, Any]:
        prompt_channel = dataset_json.get("prompt_channel")
        previous_stage_channels = list(range(len(dataset_json["channel_names"]), num_input_channels))
        supplied_channels = previous_stage_channels if prompt_channel is None else [prompt_channel]
        prompt = settings.prompt if settings.prompt != "auto" else "supplied" if supplied_channels else "self"
        if prompt == "supplied" and not supplied_channels:
            raise InputError(
                'prompt is "supplied", but the dataset has none. Add one with `nnUNetv2_mamba add-prompts`.'
            )
        planned = configuration.network_arch_init_kwargs
        return {
            **compute_prompt_mamba_geometry(
                configuration.patch_size, configuration.spacing, planned["strides"], planned["kernel_sizes"]
            ),
            **settings.select_non_null("recomputed_stages"),
            **settings.select("widths", "depths", "detail_widths", "global_mixer", "mamba_norm"),
            **settings.select("channel_attention", "window_attention", "boundary_filter"),
            "prompt": prompt,
            "prompt_channels": supplied_channels if prompt == "supplied" else [],
            "image_channels": [channel for channel in range(num_input_channels) if channel != prompt_channel],
        }

    def build_loss_targets(self) -> LossTargets:
        return LossTargets(self.scheme, self.configuration_manager.spacing)

    def _build_loss(self) -> PromptMambaLoss:
        network = self.unwrapped_network
        return PromptMambaLoss(
            self.scheme,
            network.token_stride,
            has_boundary_map=network.decoder.filter is not None,
            organ_heads=self._select_organ_heads() if network.prompt == "self" else [],
            batch_dice=self.configuration_manager.batch_dice,
            ddp=self.is_ddp,
            lesion_weight=self.settings.resolve_lesion_weight(self.scheme.num_foreground_heads),
            **self.settings.select("class_weight_power", "boundary_weight", "auxiliary_weight"),
        )

    def _select_organ_heads(self) -> list[int]:
        foreground = {
            name: label
            for name, label in self.dataset_json["labels"].items()
            if name != "ignore" and np.any(np.asarray(label, int))
        }
        heads = {
            name: index if self.scheme.has_regions else int(label)
            for index, (name, label) in enumerate(foreground.items())
        }
        if unknown := set(self.settings.prompt_labels or ()) - set(heads):
            raise InputError(f"prompt_labels contains {sorted(unknown)}, but the foreground labels are {list(heads)}.")
        return [heads[name] for name in self.settings.prompt_labels or heads]
