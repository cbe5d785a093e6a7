"""Converts an external test set to a model's intensities, label values and file format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import SimpleITK as sitk
from pydantic import BaseModel, Field, model_validator

from nnunetv2_mamba.datasets.splits import compute_fingerprint
from nnunetv2_mamba.evaluation.provenance import find_prompts_json
from nnunetv2_mamba.io.dataset_json import DatasetJson, PromptsJson
from nnunetv2_mamba.io.discovery import find_images, find_scans
from nnunetv2_mamba.io.geometry import make_image_like, reorient_to_reference
from nnunetv2_mamba.io.images import read_header, read_image, read_labels, write_image
from nnunetv2_mamba.planning.intensities import ChannelExpectation, find_intensity_problem
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json, write_json

Percentile = Annotated[float, Field(ge=0, le=100)]


class IntensityMapping(BaseModel, extra="forbid", allow_inf_nan=False):
    """A linear map from a scan's `window` or `percentiles` to `target`, by default the model's foreground range."""

    window: tuple[float, float] | None = None
    percentiles: tuple[Percentile, Percentile] | None = None
    target: tuple[float, float] | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        source = self.window or self.percentiles
        if not source or (self.window and self.percentiles) or source[0] >= source[1]:
            raise ValueError("give either window or percentiles, as [low, high]")
        return self


class ExternalSet(BaseModel, extra="forbid"):
    """The JSON file that describes an external test set. docs/study.md explains its keys."""

    images: Path
    references: Path
    intensities: list[IntensityMapping | Literal["unchanged"]]
    label_mapping: dict[int, int]
    labels: dict[str, list[int]] | None = None


def read_external_set(path: Path) -> ExternalSet:
    """Read the description of an external test set, and resolve its directories against that file's."""
    external = read_json(path, ExternalSet, "an external test set")
    external.images, external.references = (
        (path.parent / directory).resolve() for directory in (external.images, external.references)
    )
    return external


def convert_external_set(
    external: ExternalSet,
    dataset: DatasetJson,
    channels: Sequence[ChannelExpectation],
    training_scans: Mapping[str, Sequence[Path]],
    output: Path,
) -> None:
    """Validate an external test set, and write its mapped copy.

    Args:
        external: The test set.
        dataset: The dataset.json of the models.
        channels: What the models expect of each channel.
        training_scans: The files of the dataset's cases, none of which may be in the test set.
        output: An empty directory. It gets `scans` and `references`.
    """
    scans, references = find_scans(external.images), find_images(external.references)
    if unpaired := scans.keys() ^ references.keys():
        raise InputError(
            f"only one of {external.images} and {external.references} has {format_truncated_list(unpaired)}"
        )
    prompts = find_prompts_json(external.images)
    image_channels = [index for index in range(len(channels)) if index != dataset.prompt_channel]
    _check_description(external, dataset, prompts, len(image_channels))
    mappings = dict(zip(image_channels, external.intensities, strict=True))
    for case, files in scans.items():
        if sorted(files) != list(range(len(channels))):
            raise InputError(f"{case} in {external.images} has the channels {sorted(files)}; expected {len(channels)}")
    _check_not_in_dataset(
        [files[image_channels[0]] for files in scans.values()],
        [files[image_channels[0]] for files in training_scans.values()],
    )

    (output / "scans").mkdir()
    (output / "references").mkdir()
    write_json(prompts.model_dump(include=set(PromptsJson.model_fields)), output / "scans" / "prompts.json")
    for case, files in scans.items():
        scan_path = files[image_channels[0]]
        grid = read_header(scan_path)
        for index, path in files.items():
            image = reorient_to_reference(read_image(path), grid, path, scan_path)
            if index in mappings:
                image = _map_intensities(image, mappings[index], channels[index], path)
            write_image(image, output / "scans" / f"{case}_{index:04d}{dataset.file_ending}", template=scan_path)
        labels = reorient_to_reference(read_labels(references[case]), grid, references[case], scan_path)
        labels = _map_labels(labels, external.label_mapping, references[case])
        write_image(labels, output / "references" / f"{case}{dataset.file_ending}", template=scan_path)


def _check_description(external: ExternalSet, dataset: DatasetJson, prompts: PromptsJson, channel_count: int) -> None:
    if prompts.prompt_channel != dataset.prompt_channel:
        raise InputError(
            f"prompt_channel is {dataset.prompt_channel} for the models, but {prompts.prompt_channel} for "
            f"{external.images}. `nnUNetv2_mamba add-prompts` adds prompts to a dataset or to a directory of scans."
        )
    if len(external.intensities) != channel_count:
        raise InputError(f'"intensities" of {external.images} needs one entry per image channel: {channel_count}')
    values = set(external.label_mapping.values()).union(*(external.labels or {}).values())
    if unknown := values - dataset.label_values:
        raise InputError(
            f'"label_mapping" or "labels" of {external.images} has the value {min(unknown)}, but the models\' '
            f"label values are {sorted(dataset.label_values)}"
        )


def _check_not_in_dataset(paths: Sequence[Path], training_paths: Sequence[Path]) -> None:
    sizes, fingerprints = set(map(_read_sorted_size, paths)), {_read_fingerprint(path): path for path in paths}
    for training_path in training_paths:
        if _read_sorted_size(training_path) in sizes and (path := fingerprints.get(_read_fingerprint(training_path))):
            raise InputError(f"{path} is not external: it has the voxels of the dataset's {training_path}")


def _read_sorted_size(path: Path) -> tuple[int, ...]:
    return tuple(sorted(read_header(path).size))


def _read_fingerprint(path: Path) -> str:
    return compute_fingerprint(sitk.GetArrayFromImage(read_image(path)))


def _map_intensities(
    image: sitk.Image, mapping: IntensityMapping | Literal["unchanged"], channel: ChannelExpectation, path: Path
) -> sitk.Image:
    voxels = sitk.GetArrayFromImage(image).astype(np.float32)
    if mapping == "unchanged":
        if problem := find_intensity_problem(voxels.reshape(-1, *voxels.shape[-2:]), channel):
            raise InputError(f'{path} does not fit the channel {channel.name!r}: {problem} Map its "intensities".')
        return image
    low, high = np.percentile(voxels, mapping.percentiles) if mapping.percentiles else np.array(mapping.window)
    if low == high:
        raise InputError(f"{path} has the value {low:g} at both percentiles {mapping.percentiles}")
    mapped = np.interp(voxels, (low, high), mapping.target or channel.foreground_range)  # clips outside the range
    return make_image_like(mapped.astype(np.float32), image)


def _map_labels(image: sitk.Image, mapping: Mapping[int, int], path: Path) -> sitk.Image:
    values = sitk.GetArrayFromImage(image)
    mapped = np.zeros(values.shape, np.min_scalar_type(max(mapping.values(), default=0)))
    for value in np.unique(values).tolist():
        if value and value not in mapping:
            raise InputError(f'{path} contains the value {value}, which "label_mapping" lacks; map it to 0 to omit it')
        mapped[values == value] = mapping.get(value, 0)
    return make_image_like(mapped, image)
