"""The "mamba" key of a plans configuration. docs/settings.md explains each entry."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from nnunetv2_mamba.optim import muon
from nnunetv2_mamba.utils.errors import InputError

DEFAULT_LESION_WEIGHT = 0.5

Fraction = Annotated[float, Field(ge=0, le=1)]
Width = Annotated[int, Field(ge=4, le=4096)]
Depth = Annotated[int, Field(ge=1, le=64)]


class Settings(BaseModel):
    """One object for both trainers, so that one plans file serves both. Each ignores the other's section."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    num_epochs: PositiveInt = 1000
    iterations_per_epoch: PositiveInt = 250
    val_iterations_per_epoch: PositiveInt = 50
    batch_size: PositiveInt | None = None
    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    learning_rate: PositiveFloat = 1e-3
    final_learning_rate: NonNegativeFloat = 1e-6
    halving_epochs: tuple[PositiveInt, ...] = ()
    warmup_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    adam_beta2: Annotated[float, Field(gt=0, lt=1)] = 0.95
    weight_decay: NonNegativeFloat = 0.01
    muon_factor: PositiveFloat = muon.DEFAULT_FACTOR
    muon_weight_decay: NonNegativeFloat = muon.DEFAULT_WEIGHT_DECAY
    muon_max_width: PositiveInt = muon.DEFAULT_MAX_WIDTH
    oversample_foreground: Fraction = 0.33
    batch_dice: bool | None = True
    augmentation: Literal["nnunet", "minimal"] = "nnunet"
    elastic_probability: Fraction = 0.5
    auxiliary_weight: NonNegativeFloat = 1.0
    lesion_weight: NonNegativeFloat | None = None
    recomputed_stages: Literal[0, 1, 2, 3, 4] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    data_pipeline: Literal["device", "nnunet"] = "device"
    case_cache_gb: NonNegativeFloat | None = None
    cuda_graph: bool = True

    # Prompt-Mamba-AF
    widths: tuple[Width, Width, Width, Width] = (64, 128, 320, 512)
    depths: tuple[Depth, Depth, Depth, Depth] = (1, 2, 3, 3)
    detail_widths: tuple[Width, Width] = (16, 32)
    prompt: Literal["auto", "self", "supplied", "random", "none"] = "auto"
    prompt_labels: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    global_mixer: Literal["mamba", "attention", "none"] = "mamba"
    mamba_norm: bool = True
    channel_attention: bool = True
    window_attention: bool = True
    boundary_filter: bool = True
    class_weight_power: Fraction = 0.25
    boundary_weight: NonNegativeFloat = 0.5

    # CenterMamba-SAM
    backbone: str = "facebook/sam2.1-hiera-tiny"
    slice_upscaling: Literal[1, 2, 4] = 1
    slice_stride: Literal[1, 2, 4] | None = None
    decoder_widths: tuple[Width, Width, Width, Width, Width] = (16, 32, 48, 96, 128)
    adapters: bool = True
    adapter_width: Width = 32
    scan_order: Literal["corner-axis-centre", "centre-first", "raster"] = "corner-axis-centre"
    prior_synthesis: bool = True
    anchors: Depth = 8
    memory_reach: Annotated[int, Field(ge=0, le=64)] = 2
    memory_decoder: bool = True
    focal_gamma: Annotated[float, Field(ge=1)] = 2.0

    def resolve_lesion_weight(self, num_foreground_heads: int) -> float:
        """By default, the lesion loss needs a single foreground label: beside an organ, it suppresses the tumours."""
        if self.lesion_weight is not None:
            return self.lesion_weight
        return DEFAULT_LESION_WEIGHT if num_foreground_heads == 1 else 0.0

    def select(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def select_non_null(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.select(*names).items() if value is not None}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    if unknown := sorted(set(values) - set(Settings.model_fields)):
        raise InputError(f'Unknown "mamba" settings: {", ".join(unknown)}. Known: {", ".join(Settings.model_fields)}.')
    try:
        return Settings(**values)
    except ValidationError as error:
        messages = (f"{each['loc'][0]} = {values[str(each['loc'][0])]!r}: {each['msg']}" for each in error.errors())
        raise InputError(f'Invalid "mamba" settings: {"; ".join(messages)}.') from None


def get_plans_settings(plans: Mapping[str, Any], configuration: str) -> dict[str, Any]:
    """Merged along `inherits_from`, where nnU-Net would let a child's dictionary replace its parent's."""
    entry = plans["configurations"][configuration]
    own = entry.get("mamba", {})
    if not isinstance(own, dict):
        raise InputError(f'"mamba" in the configuration {configuration} must be a dictionary, not {own!r}.')
    return (get_plans_settings(plans, entry["inherits_from"]) if "inherits_from" in entry else {}) | own
