"""All of `segment` but the network, on a 512 x 512 x 400 DICOM series: python -m benchmarks.segment

Each row is a new process, timed from start to exit. The model has LiTS's spacing, 128³ patches and three classes. Its
network is a minimal U-Net whose output is replaced by intensity thresholds, so that the results contain a liver and
its tumours. The time in that network is subtracted. One column also omits the sliding window's work between its calls.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
import torch

from benchmarks.timing import print_header, print_row
from nnunetv2_mamba.cli.main import main as run_command
from nnunetv2_mamba.utils.devices import describe_device
from nnunetv2_mamba.utils.files import write_json

NETWORK_CLASS = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
NETWORK_ARGUMENTS = {
    **{"n_stages": 2, "features_per_stage": 1, "conv_op": "torch.nn.Conv3d", "kernel_sizes": 1, "strides": [1, 2]},
    **{"n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1},
}
FAT_HU, LIVER_HU, TUMOUR_HU = -100, 100, 200
NUM_SMALL_LESIONS = 50  # outside the liver, where the operating point removes them


def write_series(directory: Path, stride: int) -> None:
    """Write a phantom as an uncompressed CT series, with every `stride`-th voxel along each axis."""
    from benchmarks.evaluation import SPACING, make_phantom

    labels, rng = make_phantom(0, NUM_SMALL_LESIONS, seed=1)[::stride, ::stride, ::stride], np.random.default_rng(0)
    y, x = np.ogrid[-1 : 1 : labels.shape[1] * 1j, -1 : 1 : labels.shape[2] * 1j]
    body = np.where((y / 0.8) ** 2 + x**2 < 0.9, FAT_HU, -1000)
    directory.mkdir()
    for index, plane in enumerate(labels):
        pixels = np.choose(plane, [body, LIVER_HU, TUMOUR_HU]) + rng.normal(1024, 8, plane.shape)
        dataset = pydicom.Dataset()
        dataset.set_pixel_data(pixels.clip(0).astype(np.uint16), "MONOCHROME2", 12)
        attributes: dict[Any, Any] = {
            "SOPClassUID": pydicom.uid.CTImageStorage,
            "Modality": "CT",
            "StudyInstanceUID": "2.25.1",
            "SeriesInstanceUID": "2.25.2",
            "FrameOfReferenceUID": "2.25.3",
            "InstanceNumber": index + 1,
            "ImagePositionPatient": [0, 0, index * stride * SPACING[0]],
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [stride * spacing for spacing in SPACING[1:]],
            "RescaleIntercept": -1024,
            "RescaleSlope": 1,
        }
        dataset.update(attributes)
        dataset.save_as(directory / f"IM{index:06d}", enforce_file_format=True)


def write_model(directory: Path, stride: int) -> None:
    """Write a calibrated stock model, whose normalisation only clips."""
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    from nnunetv2_mamba.evaluation.checkpoints import compute_weights_digest
    from nnunetv2_mamba.evaluation.operating_point import LesionCriteria, OperatingPoint, write_operating_point

    architecture = {"network_class_name": NETWORK_CLASS, "arch_kwargs": NETWORK_ARGUMENTS}
    configuration: dict[str, Any] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [128 // stride] * 3,
        "spacing": [stride, 0.7676 * stride, 0.7676 * stride],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": architecture | {"_kw_requires_import": ["conv_op"]},
    }
    for name, order in {"data": 3, "seg": 1, "probabilities": 1}.items():
        configuration[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{name}_kwargs"] = {
            "is_seg": name == "seg",
            "order": order,
            "order_z": 0,
            "force_separate_z": None,
        }
    intensities = {"mean": 0, "std": 1, "min": FAT_HU, "percentile_00_5": FAT_HU, "percentile_99_5": TUMOUR_HU}
    plans = {
        **{"dataset_name": "Dataset001_Phantom", "plans_name": "plans", "label_manager": "LabelManager"},
        **{"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]},
        "image_reader_writer": "SimpleITKIOWithReorient",
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {"3d_fullres": configuration},
    }
    (directory / "fold_0").mkdir(parents=True)
    write_json(plans, directory / "plans.json")
    labels = {"background": 0, "liver": 1, "tumour": 2}
    write_json({"channel_names": {0: "CT"}, "labels": labels, "file_ending": ".nii.gz"}, directory / "dataset.json")
    checkpoint = {
        "network_weights": get_network_from_plans(NETWORK_CLASS, NETWORK_ARGUMENTS, ["conv_op"], 1, 3).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": None,
    }
    torch.save(checkpoint, directory / "fold_0" / "checkpoint_final.pth")
    point = OperatingPoint(
        criteria={"tumour": LesionCriteria(threshold=0.4, min_volume_mm3=10, organ="liver")},
        weights_digests={0: compute_weights_digest(directory / "fold_0")},
    )
    write_operating_point(point, directory)


def run_segment(arguments: list[str]) -> None:
    """Run the command in this process, and print its resource use as JSON."""
    starts, ends = [], []  # the wall and CPU time at each call of the network

    def start_timer(module: torch.nn.Module, _: object) -> None:
        if NETWORK_CLASS.endswith(f".{type(module).__name__}"):
            starts.append((time.perf_counter(), time.process_time()))

    def replace_logits(module: torch.nn.Module, inputs: tuple[torch.Tensor], _: object) -> Any:
        if not NETWORK_CLASS.endswith(f".{type(module).__name__}"):
            return None
        liver = (inputs[0] - (FAT_HU + LIVER_HU) / 2) / 10
        logits = torch.cat([0 * liver, liver, liver + (inputs[0] - (LIVER_HU + TUMOUR_HU) / 2) / 10], 1)
        ends.append((time.perf_counter(), time.process_time()))
        return logits

    torch.nn.modules.module.register_module_forward_pre_hook(start_timer)
    torch.nn.modules.module.register_module_forward_hook(replace_logits)
    if run_command(["segment", *arguments]):
        raise SystemExit(1)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # kB on Linux
    network_seconds, network_cpu_seconds = np.subtract(ends, starts).sum(axis=0)
    window_seconds = ends[-1][0] - starts[0][0]
    print(json.dumps([network_seconds, window_seconds, time.process_time() - network_cpu_seconds, peak_bytes]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1, help="shrinks the series, for a quick check")
    parser.add_argument("--repeats", type=int, default=3, help="each row is the median")
    arguments = parser.parse_args(argv)
    print(describe_device(torch.device("cpu")))
    print_header("Input", "Lesions", "Time (s)", "Outside the sliding window (s)", "CPU time (s)", "Peak memory (GB)")
    with tempfile.TemporaryDirectory() as directory:
        model, series, output = (Path(directory, name) for name in ("model", "series", "output"))
        write_model(model, arguments.stride)
        write_series(series, arguments.stride)
        rows = {
            "Directory": [str(series)],
            "Directory, uncalibrated": [str(series), "--uncalibrated"],
            "Zip file": [shutil.make_archive(str(series), "zip", series)],
        }
        program = "import sys; from benchmarks.segment import run_segment; run_segment(sys.argv[1:])"
        for name, options in rows.items():
            command = [sys.executable, "-c", program, str(model), *options, "-o", str(output), "-device", "cpu"]
            samples = []
            for _ in range(arguments.repeats):
                shutil.rmtree(output, ignore_errors=True)
                start = time.perf_counter()
                network_seconds, window_seconds, *others = json.loads(subprocess.check_output(command).splitlines()[-1])
                total_seconds = time.perf_counter() - start
                samples.append([total_seconds - network_seconds, total_seconds - window_seconds, *others])
            *seconds, peak_bytes = np.median(samples, axis=0)
            lesion_count = len((output / "lesions.csv").read_text().splitlines()) - 1
            print_row(name, lesion_count, *(f"{value:.1f}" for value in seconds), f"{peak_bytes / 1e9:.2f}")


if __name__ == "__main__":
    main()
