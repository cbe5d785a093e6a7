"""`nnUNetv2_mamba segment` beside nnU-Net's two prediction commands: python -m benchmarks.prediction PLANS_FILE

Each command is a new process, with the same plans, folds, mirroring and scans. The weights are untrained and the masks
empty, so `segment` draws no lesions. Speed is relative to the faster stock command. It needs nnU-Net 2.9.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
import torch

from benchmarks.timing import print_header, print_row
from benchmarks.untrained_models import write_untrained_model
from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.experiments.installation import TRAINERS, find_nnunet_command
from nnunetv2_mamba.io.geometry import Grid, make_image_like
from nnunetv2_mamba.io.images import write_image
from nnunetv2_mamba.layers.grids import resize
from nnunetv2_mamba.utils.devices import describe_device
from nnunetv2_mamba.utils.files import read_json

PEER = "nnUNetTrainer"
STOCK_COMMANDS = ("predict", "predict_streaming")
COMMANDS = (*STOCK_COMMANDS, "segment")
CT_GEOMETRY = ((400, 512, 512), (1.0, 0.7, 0.7))  # the shape and the spacing, (z, y, x)
MRI_GEOMETRY = ((182, 218, 182), (1.0, 1.0, 1.0))
# A process inherits its parent's peak memory, so a small one starts the command. Linux counts it in KiB.
LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)
sys.exit(status)
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # with those of the worker processes that the command waited for
    peak_bytes: float  # the resident memory of its largest process


def write_scans(directory: Path, channel_names: list[str], arguments: argparse.Namespace) -> None:
    """Write `arguments.cases` phantoms. A channel that is no CT has zeros around the body, like a stripped MRI."""
    default_shape, default_spacing = CT_GEOMETRY if channel_names[0] == "CT" else MRI_GEOMETRY
    shape, spacing = arguments.shape or default_shape, arguments.spacing or default_spacing
    grid = Grid(tuple(shape[::-1]), np.diag([*spacing[::-1], 1]))
    directory.mkdir()
    for case in range(arguments.cases):
        phantom = torch.from_numpy(sitk.GetArrayFromImage(make_phantom(case)[0])).float()
        voxels = resize(phantom[None, None], shape)[0, 0].short().numpy()
        for channel, name in enumerate(channel_names):
            image = make_image_like(voxels if name == "CT" else voxels.clip(0), grid)
            write_image(image, directory / f"case{case}_{channel:04d}.nii.gz")


def make_command(
    name: str, model_directory: Path, scans: Path, output: Path, arguments: argparse.Namespace
) -> list[str]:
    folds = ["-f", *map(str, range(arguments.folds))]
    options = [*folds, "-device", arguments.device, *["--disable_tta"] * arguments.disable_tta, "-o", str(output)]
    if name == "segment":
        return [str(find_nnunet_command("nnUNetv2_mamba")), name, str(model_directory), str(scans), *options]
    trainer, plans, configuration = model_directory.name.split("__")
    model = ["-d", model_directory.parent.name, "-tr", trainer, "-p", plans, "-c", configuration]
    return [str(find_nnunet_command(f"nnUNetv2_{name}")), "-i", str(scans), *model, *options]


def measure_command(command: list[str], environment: dict[str, str]) -> Measurement:
    start = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *command], capture_output=True, text=True, env=os.environ | environment
    )
    seconds, lines = time.perf_counter() - start, result.stderr.splitlines(keepends=True)
    if result.returncode:
        raise ChildProcessError(f"{' '.join(command)} failed:\n{''.join(lines[-30:])}")
    print("".join(line for line in lines if line.startswith("Not using the ")), end="")  # see utils/verification.py
    return Measurement(seconds, *map(float, result.stdout.split()))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path, help="such as nnUNetPlans.json, with its dataset.json beside it")
    parser.add_argument("-c", "--configuration", default="3d_fullres")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--folds", type=int, default=1, help="how many")
    parser.add_argument("--disable-tta", action="store_true", help="no mirroring, in any command")
    parser.add_argument("--backbone", help="CenterMamba-SAM's, if not the plans'; only its configuration is read")
    parser.add_argument("--scans", type=Path, help="a directory like imagesTs (default: synthetic scans)")
    parser.add_argument("--cases", type=int, default=1, help="the number of synthetic scans")
    parser.add_argument("--shape", type=int, nargs=3, help="z y x (default: 400 512 512 for CT, else 182 218 182)")
    parser.add_argument("--spacing", type=float, nargs=3, help="z y x in mm (default: 1 0.7 0.7 for CT, else 1 1 1)")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest counts; a first run may compile kernels")
    parser.add_argument("--trainers", nargs="*", default=TRAINERS, help=f"to compare with {PEER}")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=["segment"], help="for those trainers")
    parser.add_argument("--peer-commands", nargs="*", choices=COMMANDS, default=STOCK_COMMANDS, help=f"for {PEER}")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    plans, dataset_json = (
        read_json(path, dict[str, Any]) for path in (arguments.plans, arguments.plans.with_name("dataset.json"))
    )
    if arguments.backbone:
        plans["configurations"][arguments.configuration].setdefault("mamba", {})["backbone"] = arguments.backbone
    print(describe_device(torch.device(arguments.device)))
    print_header("Trainer", "Command", "Time (s)", "Speed", "CPU time (s)", "Peak memory (GB)")
    runs = {PEER: arguments.peer_commands} | dict.fromkeys(arguments.trainers, arguments.commands)
    peer_seconds = []
    with tempfile.TemporaryDirectory() as directory:
        root, scans = Path(directory), arguments.scans or Path(directory, "scans")
        if not arguments.scans:
            write_scans(scans, list(dataset_json["channel_names"].values()), arguments)
            dataset_json["file_ending"] = ".nii.gz"
        for trainer, names in runs.items():
            with contextlib.redirect_stdout(io.StringIO()):
                model = write_untrained_model(
                    root, trainer, plans, dataset_json, arguments.configuration, arguments.folds
                )
            for name in names:
                outputs = (root / f"{trainer}_{name}_{index}" for index in range(arguments.repeats))
                commands = (make_command(name, model, scans, output, arguments) for output in outputs)
                seconds, cpu_seconds, peak_bytes = min(
                    measure_command(command, {"nnUNet_results": directory}) for command in commands
                )
                speed = ""
                if trainer == PEER and name in STOCK_COMMANDS:
                    peer_seconds.append(seconds)
                elif peer_seconds:
                    speed = f"{min(peer_seconds) / seconds:.1f}x"
                print_row(trainer, name, f"{seconds:.1f}", speed, f"{cpu_seconds:.0f}", f"{peak_bytes / 1e9:.1f}")


if __name__ == "__main__":
    main()
