"""Small versions of both networks, and helpers for the tests that use them."""

import torch

from nnunetv2_mamba.networks import CenterMambaSAM, PromptMambaAF

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HIERA = {
    "model_type": "sam2_hiera_det_model",
    "hidden_size": 4,
    "embed_dim_per_stage": [4, 8, 16, 32],
    "blocks_per_stage": [1, 1, 2, 1],
    "num_attention_heads_per_stage": [1, 1, 2, 2],
    "global_attention_blocks": [3],
    "initializer_range": 0.3,
}
PROMPT_SIZES = {"widths": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "detail_widths": [4, 8]}
SETTINGS = PROMPT_SIZES | {"decoder_widths": [4, 8, 8, 8, 16], "adapter_width": 4}


def build_prompt_mamba(channels=1, classes=3, axes=3, **options):
    options.setdefault("strides", [[1] * axes] + [[2] * axes] * 5)
    return PromptMambaAF(channels, classes, **PROMPT_SIZES | options).to(DEVICE)


def build_centermamba(channels=1, classes=3, axes=3, **options):
    """With adapters that are no longer the identity."""
    options.setdefault("slice_axis", 0 if axes == 3 else None)
    network = CenterMambaSAM(channels, classes, HIERA, widths=SETTINGS["decoder_widths"], adapter_width=4, **options)
    randomize_adapter_weights(network)
    return network.to(DEVICE)


def randomize_adapter_weights(network):
    for name, parameter in network.named_parameters():
        if name.startswith("encoder.adapters.") and name.endswith(".up.weight"):
            torch.nn.init.normal_(parameter, std=0.3)


def save_random_sam2(directory):
    """A local model directory, as a user without the hub would supply."""
    from transformers import Sam2Config, Sam2Model

    vision = {"backbone_config": HIERA, "backbone_channel_list": HIERA["embed_dim_per_stage"][::-1]}
    model = Sam2Model(Sam2Config(vision_config=vision, mask_decoder_config={"mlp_dim": 8}))
    # As in trained weights. With zeros, a blank slice has no variance in any layer norm, and its gradient overflows.
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(directory)


def find_parameters_without_gradient(network):
    return [
        name
        for name, parameter in network.named_parameters()
        if parameter.requires_grad
        and (parameter.grad is None or not parameter.grad.isfinite().all() or not parameter.grad.any())
    ]
