"""The checks that `nnUNetv2_mamba doctor` makes of the environment. They also run if nnU-Net is broken."""

import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SUPPORTED_NNUNET_RELEASES = ("2.8.", "2.9.")
TRAINERS = ("PromptMambaTrainer", "CenterMambaSAMTrainer")
REINSTALL_NNUNET = "Use a fresh environment, or run: pip install --force-reinstall --no-deps 'nnunetv2>=2.8.1,<2.10'"


class CheckResult(NamedTuple):
    """The result of one check."""

    subject: str
    state: str
    fix: str | None = None  # None if the check passed


def find_nnunet_command(name: str) -> str | None:
    """Find a command in this Python environment, whether or not the environment is activated."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    return shutil.which(name, path=os.pathsep.join(sysconfig.get_path("scripts", scheme) for scheme in schemes))


def check_installation() -> Iterator[CheckResult]:
    """Check nnU-Net, the trainers, the three root directories, the device and the scan back end."""
    nnunet = _check_nnunet()
    yield nnunet
    yield _check_command()
    if nnunet.fix is None:
        yield from map(_check_trainer, TRAINERS)
    yield from map(_check_root_directory, ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"))
    yield from _check_device()


def _check_nnunet() -> CheckResult:
    spec = importlib.util.find_spec("nnunetv2")
    installed = next(iter(importlib.metadata.distributions(name="nnunetv2")), None)
    if spec is None or spec.origin is None or installed is None:
        return CheckResult("nnU-Net", "not installed", REINSTALL_NNUNET)
    actual, expected = (
        Path(spec.origin).resolve().parent,
        Path(str(installed.locate_file("nnunetv2"))).resolve(),
    )
    owners = set(importlib.metadata.packages_distributions().get("nnunetv2", ())) - {"nnunetv2"}
    if expected.is_dir() and actual != expected:  # an editable install has no directory there
        return CheckResult(
            "nnU-Net",
            f"{actual} shadows {installed.version} in {expected}",
            f"Take {actual.parent} off PYTHONPATH.",
        )
    if owners:
        return CheckResult("nnU-Net", f"{', '.join(owners)} also installs files in {actual}", REINSTALL_NNUNET)
    if not installed.version.startswith(SUPPORTED_NNUNET_RELEASES):
        return CheckResult(
            "nnU-Net",
            f"{installed.version} in {actual} is unsupported; this package requires 2.8.1 to 2.9",
            REINSTALL_NNUNET,
        )
    return CheckResult("nnU-Net", f"{installed.version} in {actual}")


def _check_command() -> CheckResult:
    expected, on_path = find_nnunet_command("nnUNetv2_train"), shutil.which("nnUNetv2_train")
    if expected and on_path and not os.path.samefile(expected, on_path):
        return CheckResult(
            "nnUNetv2_train",
            f"{on_path} is from another environment",
            f"Put {Path(expected).parent} first on PATH.",
        )
    return CheckResult("nnUNetv2_train", on_path or "not on PATH", None if on_path else "Activate this environment.")


def _check_trainer(name: str) -> CheckResult:
    try:
        from nnunetv2_mamba.training.plans import find_trainer

        find_trainer(name)
    except Exception as error:  # nnU-Net imports every file in the trainer directories, the user's included
        fix = "Reinstall nnunetv2-mamba with pip, and check the other directories in nnUNet_extTrainer."
        return CheckResult(name, f"{type(error).__name__}: {error}", fix)
    return CheckResult(name, "found")


def _check_root_directory(variable: str) -> CheckResult:
    value = os.environ.get(variable)
    if not value:
        return CheckResult(variable, "not set", f"export {variable}=/path/to/a/directory")
    if not Path(value).is_dir():
        return CheckResult(variable, f"{value} is not a directory", "Create it, or correct the variable.")
    return CheckResult(variable, value)


def _check_device() -> Iterator[CheckResult]:
    import torch

    from nnunetv2_mamba.ops.selective_scan.backends import BACKEND_VARIABLE, check_backend, select_backend_name

    if torch.cuda.is_available():
        device, gpu = torch.device("cuda", 0), torch.cuda.get_device_properties(0)
        yield CheckResult("Device", f"{gpu.name}, {gpu.total_memory / 1e9:.0f} GB, torch {torch.__version__}")
    else:
        device = torch.device("cpu")
        yield CheckResult("Device", f"no CUDA GPU, so pass `-device cpu`; torch {torch.__version__}")
    try:
        name = select_backend_name(device)
        check_backend(name, device)
    except Exception as error:
        fix = f"Reinstall the back end, or change {BACKEND_VARIABLE}."
        yield CheckResult("Scan", f"{type(error).__name__}: {error}", fix)
        return
    if name == "torch":
        fix = f"Install Triton and a C compiler, and unset {BACKEND_VARIABLE}. Any other cause is logged above."
        yield CheckResult("Scan", "the slow PyTorch back end", fix)
    else:
        yield CheckResult("Scan", f"{name}; agrees with the PyTorch back end, forward and backward")
