"""Cross-validation folds that keep the scans of one patient, and copies of one scan, together."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from nnunetv2_mamba.io.model_directory import Splits

NUM_FOLDS = 5


def compute_fingerprint(voxels: np.ndarray) -> str:
    """Hash a scan, so that copies match whatever their format, voxel type, header, axis order and flips.

    Args:
        voxels: A 2D or 3D array.

    Returns:
        The SHA-256 of the sums of each row, column and slice.
    """
    volume = voxels.reshape(-1, *voxels.shape[-2:])
    profiles = [np.zeros(length, np.uint64) for length in volume.shape]
    for index, plane in enumerate(volume):
        # Integer sums of the bit patterns are exact in any order. Adding 0 converts -0.0 to 0.0.
        bits = np.add(plane, 0, dtype=np.float32).view(np.uint32)
        row_sums = bits.sum(axis=1, dtype=np.uint64)
        profiles[0][index] = row_sums.sum()
        profiles[1] += row_sums
        profiles[2] += bits.sum(axis=0, dtype=np.uint64)
    canonical = sorted(min(profile.tobytes(), profile[::-1].tobytes()) for profile in profiles)
    return hashlib.sha256(b"".join(canonical)).hexdigest()


def find_bids_subject(name: str) -> str | None:
    """Extract the subject from a BIDS-style name.

    Args:
        name: A case name or a relative path, such as "sub-01_ses-2" or "01_ses-2".

    Returns:
        The name up to the end of the subject label ("sub-01", "01"), or None if there is none.
    """
    match = re.match(r"(.*?(?<![a-z0-9])sub-[a-z0-9]+)|(.+?)[_/-]ses-[a-z0-9]", name, re.IGNORECASE)
    return (match[1] or match[2]) if match else None


def group_cases(cases: Iterable[str], *relations: Mapping[str, str | None]) -> list[list[str]]:
    """Partition cases into groups that are connected through any relation.

    Args:
        cases: The case names.
        *relations: Mappings such as case to patient, or case to fingerprint. Cases with equal values are related;
            a missing case or None relates to nothing.

    Returns:
        The groups and their cases, in the order of `cases`.
    """
    parents = {case: case for case in cases}

    def find_root(case: str) -> str:
        while parents[case] != case:
            case = parents[case]
        return case

    for relation in relations:
        first_cases: dict[str, str] = {}
        for case in parents:
            if (value := relation.get(case)) is not None:
                parents[find_root(case)] = find_root(first_cases.setdefault(value, case))
    groups = defaultdict(list)
    for case in parents:
        groups[find_root(case)].append(case)
    return list(groups.values())


def assign_folds(groups: Iterable[list[str]]) -> dict[str, int]:
    """Assign each group of cases to one validation fold.

    Args:
        groups: A `group_cases` result. With one case per group, the folds are nnU-Net's default folds.

    Returns:
        Each case's fold. There are fewer than `NUM_FOLDS` folds if there are fewer groups.
    """
    groups_by_name = {min(group): group for group in groups}
    if len(groups_by_name) < 2:
        return {case: 0 for group in groups_by_name.values() for case in group}
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # slow: imports scikit-learn

    splits = generate_crossval_split(sorted(groups_by_name), n_splits=min(NUM_FOLDS, len(groups_by_name)))
    return {case: fold for fold, split in enumerate(splits) for name in split["val"] for case in groups_by_name[name]}


def make_splits(folds: Mapping[str, int]) -> Splits:
    """Build the content of splits_final.json.

    Args:
        folds: Each case's validation fold.

    Returns:
        One split per fold that has a case.
    """
    return [
        {
            "train": sorted(case for case in folds if folds[case] != fold),
            "val": sorted(case for case in folds if folds[case] == fold),
        }
        for fold in sorted(set(folds.values()))
    ]
