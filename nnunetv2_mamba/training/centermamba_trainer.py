"""The trainer of CenterMamba-SAM."""

from typing import Any, ClassVar

from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunetv2_mamba.layers.sam_encoders import fetch_encoder_config
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss
from nnunetv2_mamba.networks import CenterMambaSAM
from nnunetv2_mamba.networks.base import NUM_STAGES
from nnunetv2_mamba.planning.geometry import compute_centermamba_geometry
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.training.base_trainer import MambaTrainer

TINY_HIERA_NUM_BLOCKS = 12


class CenterMambaSAMTrainer(MambaTrainer):
    """Trains `CenterMambaSAM`. Subclass it and set `fixed_settings` for a variant."""

    network_class = CenterMambaSAM
    default_settings: ClassVar[dict[str, Any]] = {"elastic_probability": 0.0, "muon_factor": 1.5}

    @classmethod
    def get_network_arguments(
        cls,
        settings: Settings,
        configuration: ConfigurationManager,
        dataset_json: dict[str, Any],
        num_input_channels: int,
    ) -> dict[str, Any]:
        backbone = fetch_encoder_config(settings.backbone)
        kernels = configuration.network_arch_init_kwargs["kernel_sizes"]
        geometry = compute_centermamba_geometry(
            configuration.patch_size, configuration.spacing, kernels, settings.slice_upscaling, settings.slice_stride
        )
        is_tiny = "blocks_per_stage" in backbone and sum(backbone["blocks_per_stage"]) <= TINY_HIERA_NUM_BLOCKS
        if not is_tiny:
            geometry["recomputed_stages"] = NUM_STAGES
        return {
            "backbone_config": backbone,
            **geometry,
            **settings.select_non_null("recomputed_stages"),
            **settings.select("adapters", "adapter_width", "scan_order"),
            **settings.select("prior_synthesis", "anchors", "memory_reach", "memory_decoder"),
            "widths": settings.decoder_widths,
            "memory_slots": settings.anchors,
        }

    def load_starting_weights(self) -> None:
        backbone = self.unwrapped_network.encoder.backbone
        if not backbone.has_weights:  # a checkpoint or -pretrained_weights includes the backbone
            backbone.load_pretrained(self.settings.backbone)

    def _build_loss(self) -> CenterMambaLoss:
        return CenterMambaLoss(
            self.scheme,
            batch_dice=self.configuration_manager.batch_dice,
            ddp=self.is_ddp,
            lesion_weight=self.settings.resolve_lesion_weight(self.scheme.num_foreground_heads),
            **self.settings.select("focal_gamma", "auxiliary_weight"),
        )
