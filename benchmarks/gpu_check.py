"""Everything that needs a GPU, in one unattended run: python -m benchmarks.gpu_check [-o DIRECTORY] [--dataset 3]

Each stage is a process with its own log. A failed stage does not stop the others, and sets the exit status.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from nnunetv2.paths import nnUNet_preprocessed, nnUNet_raw
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

from nnunetv2_mamba.datasets.phantoms import write_phantoms
from nnunetv2_mamba.experiments.installation import TRAINERS, find_nnunet_command

CUDA_TESTS = ["tests/ops", "tests/networks", "tests/optim", "tests/data", "tests/inference"]
PHANTOM_DATASET, NUM_PHANTOMS, PHANTOM_SHAPE = "Dataset001_Phantoms", 10, (96, 192, 192)
SHORT_PLANS = "gpuCheckPlans"
SHORT_SETTINGS = ["num_epochs=2", "iterations_per_epoch=100", "val_iterations_per_epoch=10"]


def list_stages(dataset: str, output_directory: Path, has_phantoms: bool) -> Iterator[tuple[str, list[str | Path]]]:
    """The name and the command of each stage."""

    def make_command(name: str, *arguments: str | Path) -> list[str | Path]:
        return [str(find_nnunet_command(name)), *arguments]

    python = [sys.executable, "-m"]
    yield "tests", [*python, "pytest", "-m", "not full and not hub", *CUDA_TESTS]
    yield "torchrun", [*python, "pytest", "-m", "", "tests/workflow/test_clusters.py", "-k", "torchrun"]
    if has_phantoms:
        yield "preprocess", make_command("nnUNetv2_plan_and_preprocess", "-d", dataset, "-c", "3d_fullres")
    yield (
        "plan",
        make_command("nnUNetv2_mamba", "plan", dataset, "--name", SHORT_PLANS, "--overwrite", "--set", *SHORT_SETTINGS),
    )
    scans = Path(nnUNet_raw, maybe_convert_to_dataset_name(dataset), "imagesTr")
    for trainer in TRAINERS:
        model = ["-tr", trainer, "-p", SHORT_PLANS]
        yield f"train_{trainer}", make_command("nnUNetv2_train", dataset, "3d_fullres", "0", *model)
        for name in ("predict", "predict_streaming"):
            paths: list[str | Path] = ["-i", scans, "-o", Path(os.environ["nnUNet_results"], f"{name}_{trainer}")]
            yield (
                f"{name}_{trainer}",
                make_command(f"nnUNetv2_{name}", *paths, "-d", dataset, "-c", "3d_fullres", "-f", "0", *model),
            )
    variants = [f"{TRAINERS[0]}:case_cache_gb=0", f'{TRAINERS[0]}:data_pipeline="nnunet"']
    yield "epochs", [*python, "benchmarks.epochs", dataset, "--trainers", "nnUNetTrainer", *TRAINERS, *variants]
    plans = Path(nnUNet_preprocessed, maybe_convert_to_dataset_name(dataset), "nnUNetPlans.json")
    yield "prediction", [*python, "benchmarks.prediction", plans, "--device", "cuda", "--cases", "20", "--repeats", "2"]
    yield "tiles", [*python, "benchmarks.tiles", "--device", "cuda"]
    yield "scan", [*python, "benchmarks.scan", "--device", "cuda"]
    yield "networks", [*python, "benchmarks.networks", "--device", "cuda"]
    yield (
        "networks_compiled",
        [*python, "benchmarks.networks", "--device", "cuda", "--compile", "--plans", "cube", "brain"],
    )
    optimizations: list[str | Path] = [*python, "benchmarks.optimizations", "-o", output_directory]
    yield "optimizations", optimizations
    yield (
        "optimizations_compiled",
        [*optimizations, "--compile", "--variants", "default", "no CUDA graph", "no GPU forms"],
    )


def run_stage(name: str, command: list[str | Path], output_directory: Path) -> bool:
    log_path, start = output_directory / f"{name}.log", time.perf_counter()
    with log_path.open("w") as log:
        exit_status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
    print(f"{name}: {'FAILED' if exit_status else 'passed'} in {time.perf_counter() - start:.0f} s; see {log_path}")
    lines = log_path.read_text(errors="replace").splitlines()
    fallbacks = [line for line in lines if line.startswith("Not using the ")]  # see utils/verification.py
    print("".join(f"{line}\n" for line in lines if line.startswith("| ") or line in fallbacks), end="", flush=True)
    return not (exit_status or fallbacks)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default="gpu_check", help="the directory for logs and profiles")
    parser.add_argument("--dataset", help="a preprocessed dataset (default: synthetic phantoms)")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    arguments.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["nnUNet_results"] = str(Path(directory, "results"))
        if has_phantoms := arguments.dataset is None:
            os.environ.update({name: str(Path(directory, name)) for name in ("nnUNet_raw", "nnUNet_preprocessed")})
            write_phantoms(Path(nnUNet_raw, PHANTOM_DATASET), NUM_PHANTOMS, 0, PHANTOM_SHAPE)
        stages = list_stages(arguments.dataset or "1", arguments.output, has_phantoms)
        results = [run_stage(name, command, arguments.output) for name, command in stages]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
