import json

import pytest
from numpy.testing import assert_array_equal

from tests.datasets.files import load_json, load_voxels, make_mask, make_scan, save_dataset, save_nifti, save_reoriented


@pytest.fixture
def sources(raw):
    regions = {"whole tumour": [1, 2, 3], "core": [2, 3], "enhancing": [3]}
    save_dataset(raw / "Dataset001_Glioma", {f"c{n}": make_mask(1, 2, 3) for n in range(5)}, ["T1", "FLAIR"], regions)
    bleeds = save_dataset(raw / "Dataset002_Bleed", {f"c{n}": make_mask(1) for n in range(10)}, ["CT"], ["blood"])
    patients = [{"train": [], "val": [f"c{n}", f"c{n + 5}"]} for n in range(5)]
    (bleeds / "splits_final.json").write_text(json.dumps(patients))
    save_dataset(raw / "Dataset003_Liver", {"lits_28": make_mask(1, 2)})
    save_dataset(raw / "Dataset004_Other", {"ircadb_1": make_mask(1, 2)})


def test_composite(raw, run, sources):
    run("convert", "merge", "1:flair", raw / "Dataset002_Bleed", "Dataset003_Liver::tumour", "-d", 9)
    merged = raw / "Dataset009_Composite"
    dataset_json = load_json(merged / "dataset.json")
    assert dataset_json["channel_names"] == {"0": "zscore"}
    assert dataset_json["labels"] == {"background": 0, "lesion": 1}
    assert list(dataset_json["case_sources"].values()) == ["Glioma"] * 5 + ["Bleed"] * 10 + ["Liver"]
    assert {f"{case}.nii.gz" for case in dataset_json["case_sources"]} == {
        path.name for path in (merged / "labelsTr").iterdir()
    }
    assert_array_equal(load_voxels(merged / "imagesTr/Glioma_c0_0000.nii.gz"), make_scan(1))
    assert_array_equal(load_voxels(merged / "imagesTr/Bleed_c0_0000.nii.gz"), make_scan(0))
    assert_array_equal(load_voxels(merged / "labelsTr/Glioma_c0.nii.gz"), make_mask(1, 1, 1))
    assert_array_equal(load_voxels(merged / "labelsTr/Liver_lits_28.nii.gz"), make_mask(0, 1))
    splits = load_json(merged / "splits_final.json")
    assert len(splits) == 5
    for fold, split in enumerate(splits):
        assert sorted(split["train"] + split["val"]) == sorted(dataset_json["case_sources"])
        assert [case for case in split["val"] if "Bleed" in case] == [f"Bleed_c{fold}", f"Bleed_c{fold + 5}"]
        assert sum("Glioma" in case for case in split["val"]) == 1


def test_scan_in_two_sources_is_in_one_fold_with_its_patient(raw, run):
    first = save_dataset(raw / "Dataset001_A", {f"c{n}": make_mask(1) for n in range(5)}, labels=["lesion"])
    cases = {f"sub-{n // 2}_ses-{n % 2}": make_mask(1) for n in range(10)}
    second = save_dataset(raw / "Dataset002_B", cases, labels=["lesion"])
    for seed, case in enumerate(cases, 100):
        save_nifti(second / f"imagesTr/{case}_0000.nii.gz", make_scan(seed))
    save_reoriented(second / "imagesTr/sub-4_ses-0_0000.nii.gz", load_voxels(first / "imagesTr/c1_0000.nii.gz"))
    assert "A_c1 = B_sub-4_ses-0" in run("convert", "merge", 1, 2, "-d", 9)
    (validation,) = [split["val"] for split in load_json(*raw.glob("*Composite/splits*")) if "A_c1" in split["val"]]
    assert {"B_sub-4_ses-0", "B_sub-4_ses-1"} < set(validation)


def test_window_clips_only_ct(raw, run, sources):
    run("convert", "merge", "1:T1", 2, "-d", 9, "--ct-window", -20, 120)
    assert_array_equal(load_voxels(*raw.glob("*/imagesTr/Bleed_c0_0000.nii.gz")), make_scan(0).clip(-20, 120))
    assert_array_equal(load_voxels(*raw.glob("*/imagesTr/Glioma_c0_0000.nii.gz")), make_scan(0))


def test_ambiguous_or_leaking_merges_are_rejected(raw, run_expecting_failure, sources):
    save_dataset(raw / "Dataset005_Oracle", {"a": make_mask(1)}, ["CT", "noNorm"], ["lesion"], prompt_channel=1)
    for arguments, message in [
        (["1", "2"], "channels T1, FLAIR"),
        (["2", "3"], "among liver, tumour"),
        (["1:T1", "1:FLAIR"], "given twice"),
        (["3::tumour", "4::tumour"], "the same scans"),
        (["2", "5:1"], "channels CT"),
        (["2", "7"], "0 datasets that match 7"),
    ]:
        assert message in run_expecting_failure("convert", "merge", *arguments, "-d", 9)
