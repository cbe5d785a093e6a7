"""Locates a trained model, and describes its input channels and lesion labels without loading its weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat

from nnunetv2_mamba.evaluation.organs import is_organ_name
from nnunetv2_mamba.evaluation.probabilities import find_channels
from nnunetv2_mamba.evaluation.regions import select_regions
from nnunetv2_mamba.io.dataset_json import DatasetJson, Regions, read_dataset_json
from nnunetv2_mamba.planning.saved_plans import PROMPT_KEY
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json

MAX_SEARCH_DEPTH = 3  # an export has Dataset001_Name/<model>, and is sometimes zipped again inside a directory


@dataclass(frozen=True)
class Channel:
    """An input channel that is read from a scan, unlike a prompt."""

    index: int
    name: str  # as given to `convert`, such as "CT_arterial"
    stored_name: str  # in `channel_names`, where it selects the normalisation

    @property
    def is_ct(self) -> bool:
        return self.stored_name.upper() == "CT"


@dataclass(frozen=True)
class Model:
    """A model's directory and its dataset.json."""

    directory: Path
    dataset: DatasetJson
    ct_window: tuple[float, float] | None  # the range in HU to which `convert merge` clipped CT scans

    @property
    def channels(self) -> list[Channel]:
        """The channels other than the prompt, in the network's order."""
        return [
            Channel(index, self.dataset.channel_descriptions.get(index, name), name)
            for index, name in sorted(self.dataset.channel_names.items())
            if index != self.dataset.prompt_channel
        ]


class _MergeKeys(BaseModel):
    ct_window: tuple[FiniteFloat, FiniteFloat] | None = None


def locate_model(root: Path, configuration: str | None) -> Model:
    """Find one model in a directory.

    Args:
        root: The model's directory, or one that contains it, such as an extracted export.
        configuration: Selects among several models: a configuration such as "3d_fullres", or a directory's name.

    Raises:
        InputError: If there is no such model, or there are several; the message lists them.
    """
    if not root.is_dir():
        raise InputError(f"{root}: expected a trained model's directory or exported .zip file")
    all_directories = [
        path.parent
        for depth in range(MAX_SEARCH_DEPTH + 1)
        for path in sorted(root.glob("*/" * depth + "plans.json"))
        if any(path.parent.glob("fold_*/"))  # a fold's directory can have a plans.json too, and fold_record.json
    ]
    if not all_directories:
        raise InputError(f"{root}: contains no trained model; expected a directory with plans.json and fold_0")
    directories = [
        directory
        for directory in all_directories
        if configuration in (None, directory.name, directory.name.rpartition("__")[2])
    ]
    if len(directories) != 1:
        names = format_truncated_list([path.relative_to(root.parent) for path in directories or all_directories], 12)
        raise InputError(f"{root}: select one of its models with --configuration: {names}")
    plans = read_json(directories[0] / "plans.json", dict[str, Any], "a trained model's plans")
    # `nnUNetv2_hub package` removes the prompt's keys from dataset.json.
    dataset = read_dataset_json(path := directories[0] / "dataset.json").model_copy(update=plans.get(PROMPT_KEY))
    if not dataset.channel_names:
        raise InputError(f"{path}: has no channel_names")
    # In a dataset that `convert merge` did not write, a key of this name could mean level and width.
    ct_window = read_json(path, _MergeKeys, "nnU-Net's dataset.json").ct_window if dataset.case_sources else None
    return Model(directories[0], dataset, ct_window)


def find_channels_by_name(name: str, channels: Sequence[Channel]) -> list[Channel]:
    """Resolve the CHANNEL of an argument such as CHANNEL=PATTERN.

    Args:
        name: A channel's index or either of its names, in any letter case.
        channels: The model's channels.

    Returns:
        The matching channels: several if names repeat, and at least one.
    """
    name = name.strip().casefold()
    matches = [c for c in channels if name in (str(c.index), c.name.casefold(), c.stored_name.casefold())]
    if not matches:
        raise InputError(f"the model has no channel {name!r}; its channels are {format_channels(channels)}")
    return matches


def format_channels(channels: Sequence[Channel]) -> str:
    """Format channels for a message, as in "0 (DWI), 1 (ADC)"."""
    return ", ".join(f"{channel.index} ({channel.name})" for channel in channels)


def select_lesion_regions(
    dataset: DatasetJson, labels: Mapping[str, int | Iterable[int]] | None, calibrated_names: Collection[str]
) -> Regions:
    """Select the labels or regions whose components are numbered as lesions.

    Args:
        dataset: The model's dataset.json.
        labels: The user's choice, or None.
        calibrated_names: The lesion labels of the operating point, if there is one.

    Returns:
        Disjoint regions, since a voxel has one lesion number. By default: the calibrated ones, else those that are not
        named like organs, else all; and of nested regions, the outermost.
    """
    regions = select_regions(labels, dataset).regions or {}
    if not labels:
        names = calibrated_names or [name for name in regions if not is_organ_name(name)] or regions
        regions = {name: values for name, values in regions.items() if name in names}
    selected: Regions = {}
    for name, values in sorted(regions.items(), key=lambda item: -len(item[1])):
        if not set(values) <= dataset.label_values or not find_channels(dataset, values):
            known = ", ".join(f"{label}={','.join(map(str, region))}" for label, region in dataset.regions.items())
            raise InputError(f"--labels gives {name!r} the values {list(values)}, but the model predicts {known}")
        if set(values).isdisjoint(set().union(*selected.values())):
            selected[name] = values
        elif labels:
            raise InputError(f"--labels: {name!r} shares a value with another label, but a voxel has one lesion number")
    return {name: values for name, values in regions.items() if name in selected}
