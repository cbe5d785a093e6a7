"""The reference, for any device."""

import torch
from torch import Tensor


def transform_axis(squared: Tensor, step: float) -> Tensor:
    """(outer, size, inner) -> the minimum over offsets along `size` of `squared + (offset * step) ** 2`.

    Values are at most 1, so offsets beyond `1 / step` cannot win.
    """
    result = squared.clone()
    for offset in range(1, min(int(1 / step) + 1, squared.shape[1])):
        shifted = squared + (offset * step) ** 2
        for target, source in ((result[:, offset:], shifted[:, :-offset]), (result[:, :-offset], shifted[:, offset:])):
            torch.minimum(target, source, out=target)
    return result
