"""Writes degraded copies of scans, after the robustness test of Prompt-Mamba-AF (Table 9)."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.evaluation.degradations import add_noise, apply_motion_blur, mask_boxes
from nnunetv2_mamba.evaluation.provenance import find_prompts_json
from nnunetv2_mamba.evaluation.settings import DEGRADATIONS, Degradation
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import PromptsJson
from nnunetv2_mamba.io.discovery import find_scans, split_extension
from nnunetv2_mamba.io.geometry import make_image_like
from nnunetv2_mamba.io.images import read_channels, write_image
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json
from nnunetv2_mamba.utils.parallel import map_cases

RANGE_PERCENTILES = (0.5, 99.5)  # as in nnU-Net's CT normalisation, so that a metal implant does not set the range
UNSIGNED_ONLY_EXTENSIONS = (".png", ".bmp")

IntensityRange = tuple[float, float]


def perturb(
    scans: Path | str,
    output: Path | str,
    kinds: Sequence[str] = DEGRADATIONS,
    settings: Degradation | None = None,
    *,
    prompt_channel: int | None = None,
    workers: int | None = None,
) -> dict[str, Path]:
    """Write one degraded copy of a directory of scans per kind, ready for nnUNetv2_predict.

    Args:
        scans: The directory of scans.
        output: A new or empty directory. It gets a subdirectory per kind, and perturbation.json.
        kinds: Any of "noise", "motion" and "masking".
        settings: The strengths and the seed.
        prompt_channel: A channel to copy unchanged. By default, that of prompts.json or dataset.json.
        workers: The number of processes.

    Returns:
        The directory of each kind.

    Raises:
        InputError: If a scan is damaged or contains NaN. Nothing is written then.
    """
    scans, output, settings = Path(scans).resolve(), Path(output), settings or Degradation()
    kinds = list(dict.fromkeys(kinds))
    if not kinds or set(kinds) - set(DEGRADATIONS):
        raise InputError(f"kinds must be among {', '.join(DEGRADATIONS)}, not {kinds}")
    cases, prompts = find_scans(scans), find_prompts_json(scans)
    if prompt_channel is not None:
        if not any(prompt_channel in channels for channels in cases.values()):
            raise InputError(f"{scans}: no scan has a channel {prompt_channel}")
        prompts.prompt_channel = prompt_channel

    with create_directory_atomically(output) as staging:
        directories = {kind: staging.absolute() / kind for kind in kinds}
        for directory in directories.values():
            directory.mkdir()
            if prompts.prompt_channel is not None or prompts.prompt_is_oracle:  # `evaluate` reads the oracle flag
                write_json(prompts.model_dump(include=set(PromptsJson.model_fields)), directory / "prompts.json")
        jobs = [
            (path, case, channel, channel == prompts.prompt_channel, settings, directories)
            for case, channels in cases.items()
            for channel, path in channels.items()
        ]
        results = map_cases(_degrade_file, jobs, workers, "Degrading")
        ranges = {name: intensity_range for result in results for name, intensity_range in result.items()}
        write_json(asdict(settings) | {"ranges": ranges}, staging / "perturbation.json")
    return {kind: output / kind for kind in kinds}


def _degrade_file(
    path: Path, case: str, channel: int, is_prompt: bool, settings: Degradation, directories: dict[str, Path]
) -> dict[str, IntensityRange]:
    """Write a file's copies, and return the intensity range of each of its channels."""
    images = read_channels(path)  # also validates a prompt
    extension = split_extension(path)[1]
    name = path.name[: -len(extension)] + extension  # nnU-Net needs the extension in lower case
    if is_prompt:
        for directory in directories.values():
            shutil.copyfile(path, directory / name)
        return {}
    volumes = [Volume.from_image(image) for image in images]
    ranges = [settings.window or _compute_intensity_range(volume.array) for volume in volumes]
    # Seeding by name makes a case's copy independent of the other cases.
    seed = [settings.seed, int.from_bytes(hashlib.sha256(case.encode()).digest(), "big")]
    for kind, directory in directories.items():
        copies = []
        for index, (image, volume, intensity_range) in enumerate(zip(images, volumes, ranges, strict=True)):
            array = _degrade_volume(volume, kind, settings, intensity_range, seed, channel * len(images) + index)
            array = _cast_for_storage(array, volume.array.dtype, intensity_range, extension)
            copies.append(make_image_like(array.reshape(image.GetSize()[::-1]), image))
        write_image(sitk.Compose(copies) if len(copies) > 1 else copies[0], directory / name, template=path)
    return {f"{path.name}[{index}]" if len(ranges) > 1 else path.name: value for index, value in enumerate(ranges)}


def _degrade_volume(
    volume: Volume, kind: str, settings: Degradation, intensity_range: IntensityRange, seed: list[int], channel: int
) -> np.ndarray:
    array, (low, high) = volume.array.astype(np.float32), intensity_range
    axial = Volume(array, volume.steps, volume.origin).to_axial()
    if kind == "noise":
        add_noise(axial, settings.sigma * (high - low), np.random.default_rng([*seed, 1, channel]))
    elif kind == "motion":
        apply_motion_blur(axial, settings.motion_mm)
    else:  # the seed omits the channel, so all channels get the same boxes
        mask_boxes(axial, settings.boxes, settings.box_side, low, np.random.default_rng(seed))
    # nnU-Net crops and normalises a skull-stripped scan by its zero background. Degrading that would test the
    # preprocessing, not the network.
    if not volume.array[np.ix_(*[[0, -1]] * 3)].any():
        array[volume.array == 0] = 0
    return array


def _cast_for_storage(
    array: np.ndarray, source_dtype: np.dtype, intensity_range: IntensityRange, extension: str
) -> np.ndarray:
    if extension in UNSIGNED_ONLY_EXTENSIONS:
        return np.rint(array).clip(0, np.iinfo(source_dtype).max).astype(source_dtype)
    # Integers stay integers where rounding is negligible: float noise is twice the size and barely compresses.
    low, high = intensity_range
    if source_dtype.kind in "iu" and high - low >= 100 and max(array.max(), -array.min()) < 2**15 - 1:
        return np.rint(array, out=array).astype(np.int16)
    return array


def _compute_intensity_range(array: np.ndarray) -> IntensityRange:
    low, high = np.percentile(array, RANGE_PERCENTILES)
    return (float(low), float(high)) if low < high else (float(array.min()), float(array.max()))
