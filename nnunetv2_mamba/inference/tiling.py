"""nnU-Net's sliding window with the same tiles, mirrored copies and weights, in fewer and larger network calls."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.inference.sliding_window_prediction import compute_gaussian
from torch import Tensor
from tqdm import tqdm

from nnunetv2_mamba.inference.slice_features import Mirror, SliceFeatureWindow, pad_batch
from nnunetv2_mamba.networks import CenterMambaSAM
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.modules import unwrap_module

Slicer = tuple[slice | int, ...]  # selects a tile of (channels, z, y, x); for a 2D model, z is an integer
CPU_BATCH_VOXELS = 2**18  # larger batches leave the cache, and are slower
MAX_GPU_BATCH_VOXELS = 2**24  # eight patches of 128³
GPU_BYTES_PER_VOXEL = 2500  # a U-Net's float16 activations take about 600, and a CUDA graph holds a second copy
MAX_BATCH_SIZE = 64


class BatchedPredictor(nnUNetPredictor):
    """Batches tiles and their mirrored copies, and runs CenterMamba-SAM's encoder once per slice and in-plane mirror.

    nnU-Net still pads the image, places the tiles, swaps the folds' weights and averages the folds.
    """

    @functools.cached_property
    def batch_voxels(self) -> int:
        """The voxels of one network call. It is fixed on first use, because a CUDA graph has one input shape."""
        if self.device.type != "cuda":
            return CPU_BATCH_VOXELS
        return min(MAX_GPU_BATCH_VOXELS, torch.cuda.mem_get_info(self.device.index)[0] // GPU_BYTES_PER_VOXEL)

    @torch.inference_mode()
    def _internal_predict_sliding_window_return_logits(
        self, data: Tensor, slicers: Sequence[Slicer], do_on_device: bool = True
    ) -> Tensor:
        """Accumulates in float16 like nnU-Net, whose rounding decides some voxels at the scan's edges."""
        if self.perform_everything_on_device and not do_on_device:  # nnU-Net's retry after the GPU ran out of memory
            self.batch_voxels = 1
        data = data.to(self.device if do_on_device else "cpu")
        patch_size = tuple(self.configuration_manager.patch_size)
        gaussian = compute_gaussian(patch_size, sigma_scale=1 / 8, value_scaling_factor=10, device=data.device)
        logits = data.new_zeros(self.label_manager.num_segmentation_heads, *data.shape[1:], dtype=torch.half)
        weights, float_gaussian = torch.zeros_like(logits[0]), gaussian.float()
        network = unwrap_module(self.network)
        if isinstance(network, CenterMambaSAM) and network.slice_axis is not None:
            predictions = self._predict_columns(network, 2 + network.slice_axis, data, slicers)
        else:
            predictions = self._predict_tiles(data, slicers)
        is_silent = None if self.allow_tqdm else True  # None: unless on a terminal
        for slicer, prediction in tqdm(predictions, total=len(slicers), leave=False, unit="tile", disable=is_silent):
            # A CPU adds tensors of two dtypes several times more slowly than it converts one there and back.
            logits[slicer] = logits[slicer].float().addcmul_(prediction.to(data.device), float_gaussian)
            weights[slicer[1:]].add_(gaussian)
        if not torch.stack(logits.div_(weights).aminmax()).isfinite().all():
            raise InputError("The model's logits for this scan are NaN or exceed the range of float16.")
        return logits

    def _predict_tiles(self, data: Tensor, slicers: Sequence[Slicer]) -> Iterator[tuple[Slicer, Tensor]]:
        num_tiles = max(1, self._get_batch_size() // len(self._list_mirrors()))
        for group in itertools.batched(slicers, num_tiles):
            tiles = pad_batch(torch.stack([data[slicer] for slicer in group]).to(self.device), num_tiles)
            yield from zip(group, self._average_mirrors(tiles, lambda batch, _: self.network(batch)), strict=False)

    def _predict_columns(
        self, network: CenterMambaSAM, slice_dim: int, data: Tensor, slicers: Sequence[Slicer]
    ) -> Iterator[tuple[Slicer, Tensor]]:
        """A column is the tiles that differ only along `slice_dim` of a batch, and so share slices."""
        columns: dict[Slicer, list[Slicer]] = defaultdict(list)
        for slicer in slicers:
            columns[*slicer[: slice_dim - 1], slice(None), *slicer[slice_dim:]].append(slicer)
        if self.device.type == "cuda":
            network.verify_gpu_forms(data[slicers[0]][None].to(self.device))
        depth = self.configuration_manager.patch_size[slice_dim - 2]
        for column_slicer, tile_slicers in columns.items():
            column = data[column_slicer][None].to(self.device)
            window = SliceFeatureWindow(network, column, slice_dim, depth, self._list_mirrors(), self.batch_voxels)
            for slicer in tile_slicers:
                tile = window.advance_to(slicer[slice_dim - 1].start)  # type: ignore[union-attr]
                yield slicer, self._average_mirrors(tile, window.predict_mirrors)[0]

    def _average_mirrors(self, tiles: Tensor, predict: Callable[[Tensor, Sequence[Mirror]], Tensor]) -> Tensor:
        """`predict` takes the concatenated copies of `tiles` for some mirrors, and those mirrors."""
        mirrors, total = self._list_mirrors(), None
        for group in itertools.batched(mirrors, self._get_batch_size()):
            outputs = predict(torch.cat([_flip(tiles, mirror) for mirror in group]), group)
            for output, mirror in zip(outputs.chunk(len(group)), group, strict=True):
                total = _flip(output, mirror) if total is None else total.add_(_flip(output, mirror))
        assert total is not None
        return total.div_(len(mirrors)) if len(mirrors) > 1 else total

    def _list_mirrors(self) -> list[Mirror]:
        dims = [2 + axis for axis in self.allowed_mirroring_axes or () if self.use_mirroring]
        return [mirror for count in range(len(dims) + 1) for mirror in itertools.combinations(dims, count)]

    def _get_batch_size(self) -> int:
        """A power of two like the number of mirrors, so that all batches have one shape."""
        num_patches = self.batch_voxels // math.prod(self.configuration_manager.patch_size)
        return 2 ** int(math.log2(min(max(num_patches, 1), MAX_BATCH_SIZE)))


def _flip(batch: Tensor, mirror: Mirror) -> Tensor:
    """`batch.flip`, without its copy for the empty mirror."""
    return batch.flip(mirror) if mirror else batch
