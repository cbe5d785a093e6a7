import itertools

import numpy as np
import pytest
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunetv2_mamba.datasets.splits import compute_fingerprint, group_cases
from tests.datasets.files import load_json, make_command, make_mask, make_scan, save_nifti, save_reoriented


def save_cases(source, names):
    for seed, name in enumerate(names):
        save_nifti(source / f"{name}_ct.nii", make_scan(seed))
        save_nifti(source / f"{name}_seg.nii", make_mask(1))


def convert_and_list_folds(run, source, raw, pattern):
    run(*make_command(source, f"{pattern}_ct.nii", f"{pattern}_seg.nii"))
    splits = load_json(*raw.glob("*/splits_final.json"))
    cases = sorted(path.name.removesuffix(".nii.gz") for path in raw.glob("*/labelsTr/*"))
    assert len(splits) == 5 and sorted(case for split in splits for case in split["val"]) == cases
    assert all(sorted(split["train"] + split["val"]) == cases for split in splits)
    return [split["val"] for split in splits]


def test_unrelated_cases_get_nnunets_default_folds(source, raw, run):
    save_cases(source, cases := [f"p{patient}_{visit}" for patient in range(6) for visit in "ab"])
    expected = [split["val"] for split in generate_crossval_split(cases)]
    assert convert_and_list_folds(run, source, raw, "{case}") == expected


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("p{0}_{1}", "{patient}_{case}"),
        ("sub-{0}_ses-{1}", "{case}"),
        ("sub-{0}_ses-{1}", "sub-{case}"),
        ("sub-{0}_run-{1}", "sub-{case}"),
        ("sub-{0}/ses-{1}/anat/sub-{0}_ses-{1}", "**/{case}"),
    ],
)
def test_sessions_of_a_patient_share_a_fold(source, raw, run, name, pattern):
    save_cases(source, [name.format(patient, session) for patient in range(5) for session in "ab"])
    for first, second in convert_and_list_folds(run, source, raw, pattern):
        assert first[:-1] == second[:-1]


def test_identical_scans_share_a_fold(source, raw, run):
    save_cases(source, "abcdef")
    save_reoriented(source / "e_ct.nii", make_scan(1).astype(np.float32))
    assert sorted(convert_and_list_folds(run, source, raw, "{case}")) == [["a"], ["b", "e"], ["c"], ["d"], ["f"]]


def test_fingerprint_ignores_storage_but_not_content():
    expected = compute_fingerprint(make_scan())
    for order in itertools.permutations(range(3)):
        assert compute_fingerprint(np.flip(make_scan().transpose(order), order[:2]).astype(float)) == expected
    changed = make_scan()
    changed[3, 4, 5] += 1
    assert expected not in (compute_fingerprint(changed), compute_fingerprint(np.roll(make_scan(), 1, axis=0)))


def test_groups_are_transitive_across_relations():
    groups = group_cases("abcde", {"a": "1", "c": "1", "b": None, "e": None}, {"c": "x", "d": "x"})
    assert groups == [["a", "c", "d"], ["b"], ["e"]]
