"""Preprocessed cases: on the training device while they fit a budget, and otherwise read crop by crop."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnunetv2_mamba.data.spatial import Box
from nnunetv2_mamba.utils.devices import copy_to_device

Crop = tuple[Tensor, Tensor]  # a float32 image and int16 labels, each (channels, *box)
WHOLE_CASE = (slice(None),) * 3


class CaseStore:
    """Serves crops of cases on a device.

    Args:
        open_case: Maps a case to arrays that are read when sliced: the image and the labels, both (channels, *shape),
            and the previous stage's labels (*shape) or None. The latter become a second label channel.
        cases: Cached in this order, each if it still fits.
        device: Where crops are returned.
        cache_bytes: The budget for cached cases.
        num_threads: The threads that read other cases. With 0, a crop is read when it is collected.
        transform_previous_stage: Augments a crop of the previous stage's labels on the host. It disables the cache.
    """

    def __init__(
        self,
        open_case: Callable[[str], Sequence[Any]],
        cases: Sequence[str],
        device: torch.device,
        cache_bytes: float = 0,
        num_threads: int = 0,
        transform_previous_stage: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.open_case, self.device, self.num_threads = open_case, device, num_threads
        self.transform_previous_stage = transform_previous_stage
        self._executor = ThreadPoolExecutor(num_threads, "case_reader") if num_threads else None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.cached_bytes, cached_cases = 0, []
        for case in cases:
            image, labels, previous_stage = open_case(case)[:3]
            self.shapes[case] = tuple(image.shape[1:])
            channel_bytes = 4 * image.shape[0] + 2 * (labels.shape[0] + (previous_stage is not None))
            byte_count = math.prod(self.shapes[case]) * channel_bytes
            if transform_previous_stage is None and self.cached_bytes + byte_count <= cache_bytes:
                self.cached_bytes += byte_count
                cached_cases.append(case)
        map_cases = self._executor.map if self._executor else map
        self.cache = dict(zip(cached_cases, map_cases(self._load_case, cached_cases), strict=True))

    def request_crop(self, case: str, box: Box) -> Callable[[], Crop]:
        """Start to read `box` of `case`. The returned function collects the crop, which must not be modified."""
        if case in self.cache:
            image, labels = self.cache[case]
            return lambda: (image[:, *box], labels[:, *box])
        future = self._executor.submit(self._read_crop, case, box) if self._executor else None

        def collect_crop() -> Crop:
            image, labels = future.result() if future else self._read_crop(case, box)
            return copy_to_device(image, self.device), copy_to_device(labels, self.device)

        return collect_crop

    def close(self) -> None:
        """Stop the threads and free the cache."""
        if self._executor:
            self._executor.shutdown(cancel_futures=True)
        self._executor = None
        self.cache.clear()

    def _load_case(self, case: str) -> Crop:
        image, labels = self._read_crop(case, WHOLE_CASE, pin_memory=False)
        return image.to(self.device), labels.to(self.device)

    def _read_crop(self, case: str, box: Box, pin_memory: bool = True) -> Crop:
        image, labels, previous_stage = self.open_case(case)[:3]
        image, labels = image[:, *box], labels[:, *box]
        if previous_stage is not None:
            previous_stage = torch.from_numpy(np.array(previous_stage[box], np.int16))
            if self.transform_previous_stage is not None:
                previous_stage = self.transform_previous_stage(previous_stage)
            labels = np.concatenate([labels, previous_stage.numpy()[None]])
        pin_memory = pin_memory and self.device.type == "cuda"
        return _copy_to_tensor(image, torch.float32, pin_memory), _copy_to_tensor(labels, torch.int16, pin_memory)


def _copy_to_tensor(array: np.ndarray, dtype: torch.dtype, pin_memory: bool) -> Tensor:
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=pin_memory)
    np.copyto(tensor.numpy(), array)
    return tensor
