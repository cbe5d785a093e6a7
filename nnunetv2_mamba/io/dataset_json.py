"""nnU-Net's dataset.json, with the keys that this package adds."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt, field_validator

from nnunetv2_mamba.utils.files import read_json

Regions = dict[str, tuple[int, ...]]  # name: sorted values; a label is a region of one value


class PromptsJson(BaseModel):
    """The prompts.json beside new scans. A dataset.json has the same keys."""

    prompt_channel: int | None = None
    prompt_is_oracle: bool = False


class DatasetJson(PromptsJson, extra="allow"):
    """A dataset.json. (nnU-Net's LabelManager parses it too, but takes seconds to import.)

    Only `labels` is required, which suffices to evaluate masks. `datasets.raw.read_dataset` also requires the keys
    that training needs. `model_dump(exclude_unset=True)` returns the file's keys, unknown ones included.
    """

    channel_names: dict[int, str] = {}
    labels: dict[str, NonNegativeInt | list[NonNegativeInt]]
    regions_class_order: list[int] | None = None
    file_ending: str = ""
    numTraining: int | None = None
    overwrite_image_reader_writer: str | None = None
    dataset: dict[str, Any] | None = None  # nnU-Net's explicit file list, instead of imagesTr and labelsTr
    case_sources: dict[str, str] = {}  # case: source dataset, written by `convert merge`
    case_patients: dict[str, str] = {}  # case: patient, written by `convert` for patients with several cases
    channel_descriptions: dict[int, str] = {}  # the user's channel names, if `convert` renamed one to "CT"

    @field_validator("labels", mode="before")
    @classmethod
    def _invert_decathlon_labels(cls, labels: Any) -> Any:
        """The Medical Segmentation Decathlon maps values to names: {"1": "liver"}."""
        if isinstance(labels, dict) and all(key.isdigit() and isinstance(name, str) for key, name in labels.items()):
            return {name: value for value, name in labels.items()}
        return labels

    @property
    def regions(self) -> Regions:
        """The values of each label or region, except the background and the ignore label."""
        regions = convert_to_regions(self.labels)
        return {name: values for name, values in regions.items() if name != "ignore" and any(values)}

    @property
    def ignore_label(self) -> int | None:
        """The value that marks unannotated voxels, if the dataset has one."""
        return next(iter(convert_to_regions(self.labels).get("ignore", ())), None)

    @property
    def label_values(self) -> set[int]:
        """Every value that a label file may contain, including 0 and the ignore label."""
        return {0}.union(*convert_to_regions(self.labels).values())


def read_dataset_json(path: Path) -> DatasetJson:
    """Read and validate a dataset.json.

    Args:
        path: The file.

    Returns:
        Its content.

    Raises:
        InputError: If the file is missing, is not JSON, or has a value of the wrong type.
    """
    return read_json(path, DatasetJson, "nnU-Net's dataset.json")


def convert_to_regions(labels: Mapping[str, int | Iterable[int]]) -> Regions:
    """Normalise labels and regions to one form.

    Args:
        labels: Each name's value, or its values if it is a region.

    Returns:
        Each name's distinct values, sorted.
    """
    return {
        name: tuple(sorted({*values})) if isinstance(values, Iterable) else (values,) for name, values in labels.items()
    }
