"""Lets `-pretrained_weights` load a checkpoint that has another number of input channels.

nnU-Net passes that file to no method of the trainer. It asserts that the file's tensors have the shapes of those in
`network.state_dict()`, and then calls `network.load_state_dict`. Two state-dict hooks on our own network therefore
suffice: one relaxes the comparison for the input layers, and the other adapts their weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

INPUT_WEIGHT_KEYS = ("stem.full.0.weight", "to_colour.weight")  # (out_channels, in_channels, *kernel)


class _ShapeWithAnyInChannels(tuple[int, ...]):
    def __eq__(self, other: Any) -> bool:
        return (self[0], *self[2:]) == (other[0], *other[2:])


class _WeightWithAnyInChannels(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # results are plain tensors

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return _ShapeWithAnyInChannels(self.size())


def adapt_input_weight(weight: Tensor, in_channels: int) -> Tensor:
    """Distribute an input layer's weights equally over another number of channels.

    Args:
        weight: Shape (out_channels, any, *kernel).
        in_channels: The new number of input channels.

    Returns:
        Shape (out_channels, in_channels, *kernel). An image that is equal in all channels gives the same output.
    """
    return (weight.sum(1, keepdim=True) / in_channels).repeat_interleave(in_channels, 1)


def register_input_adaptation(network: nn.Module, log: Callable[[str], None]) -> list[RemovableHandle]:
    """Make `network` accept pretrained weights for any number of input channels.

    Args:
        network: One of our networks, without wrappers.
        log: Receives a message for each adapted layer.

    Returns:
        The hooks' handles. Remove them before training starts or a checkpoint is loaded.
    """

    def relax_shapes(_module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for key in state.keys() & INPUT_WEIGHT_KEYS:
            state[key] = state[key].as_subclass(_WeightWithAnyInChannels)

    def adapt_weights(module: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
        for key in sorted(state.keys() & INPUT_WEIGHT_KEYS):
            state[key] = state[key].detach()
            saved, required = state[key].size(1), module.get_parameter(key).size(1)
            if saved != required:
                state[key] = adapt_input_weight(state[key], required)
                log(f"Adapted the pretrained {key} from {saved} to {required} input channels, weighted equally.")

    return [
        network.register_state_dict_post_hook(relax_shapes),
        network.register_load_state_dict_pre_hook(adapt_weights),
    ]
