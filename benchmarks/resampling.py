"""nnU-Net's resampling and ours, between a 512 x 512 x 400 scan and a model's grid: python -m benchmarks.resampling"""

import functools
import time

import torch
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet

from benchmarks.timing import print_header, print_row
from nnunetv2_mamba.inference.resizing import SeparableResampler
from nnunetv2_mamba.layers.grids import resize
from nnunetv2_mamba.utils.devices import describe_device

SCAN_SHAPE, PLANNED_SHAPE, NUM_CLASSES = (400, 512, 512), (320, 400, 400), 3


def main() -> None:
    torch.manual_seed(0)
    image = resize(torch.randn(1, 1, 20, 25, 25), SCAN_SHAPE)[0].numpy()
    logits = resize(torch.randn(1, NUM_CLASSES, 20, 25, 25), PLANNED_SHAPE)[0].half()
    print(describe_device(torch.device("cpu")))
    print_header("Slices", "Data", "nnU-Net (s)", "Ours (s)", "Speed", "Largest difference")
    for thickness in (1.0, 5.0):  # thick slices are resampled one by one
        planned, scanned = (1.25 * thickness, 0.9, 0.9), (thickness, 0.7, 0.7)
        to_model, to_scan = (image, PLANNED_SHAPE, scanned, planned), (logits, SCAN_SHAPE, planned, scanned)
        for name, function, options, arguments in (
            ("Image, cubic", resample_data_or_seg_to_shape, {"order": 3}, to_model),
            ("Logits, stock plans", resample_data_or_seg_to_shape, {"order": 1}, to_scan),
            ("Logits, torch function", resample_torch_fornnunet, {}, to_scan),
        ):
            results, seconds = [], []
            for wrap in (functools.partial, SeparableResampler):
                start = time.perf_counter()
                results.append(torch.as_tensor(wrap(function, force_separate_z=None, **options)(*arguments)))
                seconds.append(time.perf_counter() - start)
            difference = results[0].sub_(results[1]).abs_().max()
            times = (f"{duration:.1f}" for duration in seconds)
            print_row(f"{thickness:g} mm", name, *times, f"{seconds[0] / seconds[1]:.1f}x", f"{difference:.0e}")


if __name__ == "__main__":
    main()
