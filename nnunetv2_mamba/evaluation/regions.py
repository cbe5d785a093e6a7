"""Selects the labels and regions to measure, and validates the values in label maps against them."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import DatasetJson, Regions, convert_to_regions
from nnunetv2_mamba.utils.errors import InputError

MAX_UNNAMED_LABELS = 200


@dataclass(frozen=True)
class RegionSelection:
    """What to measure in each label map."""

    regions: Regions | None  # None measures each value that occurs
    allowed_values: set[int] | None  # None allows any value

    def get_regions(self, *volumes: Volume) -> Regions:
        """Validate the label maps of one case, and get the regions to measure in them.

        Args:
            volumes: The label maps.

        Returns:
            `regions`, or else one region per value that occurs.

        Raises:
            InputError: If a value is not in `allowed_values`, or there are too many unnamed values.
        """
        for volume in volumes:
            if self.allowed_values is not None and (unknown := volume.extents.keys() - self.allowed_values):
                raise InputError(
                    f"{volume.name}: contains the value {min(unknown)}, but dataset.json lists "
                    f"{sorted(self.allowed_values)}; if that is intended, select regions with --labels NAME=VALUE"
                )
            if self.regions is None and len(volume.extents) > MAX_UNNAMED_LABELS:
                raise InputError(
                    f"{volume.name}: contains {len(volume.extents)} values, which look like intensities or "
                    f"probabilities; more than {MAX_UNNAMED_LABELS} labels must be named with --labels"
                )
        return self.resolve({value for volume in volumes for value in volume.extents})

    def resolve(self, present_values: Set[int]) -> Regions:
        """Get the regions to measure.

        Args:
            present_values: The foreground values that occur.

        Returns:
            `regions`, or else one region per value, named by its number.
        """
        return {str(value): (value,) for value in sorted(present_values)} if self.regions is None else self.regions


def select_regions(labels: Mapping[str, int | Iterable[int]] | None, dataset: DatasetJson | None) -> RegionSelection:
    """Select the user's labels, or else the dataset's, or else every value.

    Args:
        labels: The value or values of each name, from `--labels`.
        dataset: The dataset.json that describes the label maps.

    Returns:
        The selection. Only a dataset's labels restrict the values that a file may contain.
    """
    if labels:
        regions = convert_to_regions(labels)
        for name, values in regions.items():
            if not values or values[0] < 1 or values[-1] >= 2**16:
                raise InputError(f"label {name!r} needs values from 1 to 65535, not {list(values)}")
        return RegionSelection(regions, None)
    if dataset is None:
        return RegionSelection(None, None)
    for name, values in dataset.regions.items():
        if 0 in values:
            raise InputError(f"region {name!r} includes the background; select other regions with --labels")
    return RegionSelection(dataset.regions, dataset.label_values)


def check_values_exist(regions: Regions, present_values: Set[int], dataset: DatasetJson | None) -> None:
    """Reject a label value that neither the dataset nor any file has. It would be measured as zero lesions.

    Without a dataset.json nothing is rejected: the scans may all be free of that label.

    Args:
        regions: The regions to check.
        present_values: The foreground values that occur in the files.
        dataset: The dataset.json that describes the files.
    """
    for name, values in regions.items():
        if dataset and (unknown := set(values) - dataset.label_values - present_values):
            known = ", ".join(f"{label}={','.join(map(str, region))}" for label, region in dataset.regions.items())
            raise InputError(
                f"--labels gives {name!r} the value {min(unknown)}, which no mask contains and dataset.json does not "
                f"list; its labels are {known}"
            )
