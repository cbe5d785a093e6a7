import json
from importlib.metadata import version

import nibabel
import numpy as np
import pytest
from PIL import Image

from nnunetv2_mamba.datasets.checks import check_folder
from tests.datasets.files import (
    AFFINE,
    load_json,
    make_mask,
    make_scan,
    save_dataset,
    save_nifti,
    save_reoriented,
    transform_affine,
)

SHIFTED = transform_affine([0, 0, 1])


@pytest.fixture
def dataset(raw):
    return save_dataset(raw / "Dataset001_Liver", {"a": make_mask(1, 2), "b": make_mask(1)}, ["CT", "PET"])


def get_only_problem(*arguments):
    (finding,) = check_folder(*arguments)
    assert finding.fix
    return finding.problem


def update_dataset_json(dataset, **keys):
    (dataset / "dataset.json").write_text(json.dumps(load_json(dataset / "dataset.json") | keys))


def test_valid_data_has_no_findings(dataset):
    (dataset / "imagesTr" / ".DS_Store").write_text("unrelated")
    assert check_folder(dataset) == check_folder(dataset / "imagesTr") == []


@pytest.mark.parametrize(
    ("name", "voxels", "affine", "message"),
    [
        ("imagesTr/b_0001.nii.gz", make_scan(), SHIFTED, "another grid"),
        ("labelsTr/b.nii.gz", make_mask(1), SHIFTED, "another grid"),
        ("imagesTr/b_0001.nii.gz", np.where(make_mask(1), np.inf, make_scan()), AFFINE, "6 NaN or infinite"),
        ("imagesTr/b_0001.nii.gz", np.where(make_mask(1), np.nan, make_scan()), AFFINE, "6 NaN or infinite"),
        ("imagesTr/b_0001.nii.gz", 0 * make_scan(), AFFINE, "single value"),
        ("imagesTr/b_0000.nii.gz", make_scan() / 1000, AFFINE, "no air or fat"),
        ("imagesTr/b_0000.nii.gz", np.where(make_mask(1), -2000, make_scan() + 1024), AFFINE, "no air or fat"),
        ("imagesTr/._b_0000.nii.gz", make_scan(), AFFINE, "hidden"),
        ("labelsTr/b.nii.gz", make_mask(1, 4), AFFINE, "values 4"),
        ("labelsTr/b.nii.gz", make_mask(1) / 2, AFFINE, "are integers"),
        ("labelsTr/b.nii.gz", make_mask(1) * 0.996, AFFINE, "does not round"),
        ("labelsTr/b.nii.gz", make_mask(1), transform_affine([0, 0, 0], 1.001), "spacing"),
    ],
)
def test_faulty_file_is_named(dataset, name, voxels, affine, message):
    path = save_nifti(dataset / name, voxels, affine)
    problem = get_only_problem(dataset)
    assert str(path) in problem and message in problem


@pytest.mark.parametrize(
    ("name", "message"), [("b_0002.nii.gz", "b has channels [0, 2]"), ("b_0001.NII.GZ", "not named as")]
)
@pytest.mark.parametrize("as_new_scans", [False, True])
def test_misnamed_channels(dataset, tmp_path, name, message, as_new_scans):
    (dataset / "imagesTr/b_0001.nii.gz").rename(dataset / "imagesTr" / name)
    assert message in get_only_problem((dataset / "imagesTr").rename(tmp_path / "new") if as_new_scans else dataset)


def test_mixed_orientations_matter_only_without_a_reorienting_reader(dataset):
    for name in ("imagesTr/b_0000", "imagesTr/b_0001", "labelsTr/b"):
        save_reoriented(dataset / f"{name}.nii.gz", make_scan(5) if "images" in name else make_mask(1))
    # nnU-Net's default reader reorients since 2.9.
    assert len(check_folder(dataset)) == (1 if version("nnunetv2").startswith("2.8.") else 0)
    update_dataset_json(dataset, overwrite_image_reader_writer="SimpleITKIO")
    assert "mixed orientations: LPS (a)" in get_only_problem(dataset)
    update_dataset_json(dataset, overwrite_image_reader_writer="SimpleITKIOWithReorient")
    assert check_folder(dataset) == []


def test_new_scans_against_the_dataset_json_of_a_model(dataset, source):
    save_nifti(source / "c_0000.nii.gz", make_scan() + 1024)
    assert check_folder(source) == []
    channels, units = check_folder(source, dataset / "dataset.json")
    assert "not [0, 1]" in channels.problem and "Hounsfield" in units.fix


def test_faults_in_dataset_json(dataset):
    update_dataset_json(dataset, numTraining=3, prompt_channel=1)
    (dataset / "splits_final.json").write_text(json.dumps([{"train": ["a", "z"], "val": ["a"]}]))
    (dataset / "labelsTr/b.nii.gz").unlink()
    problems = "\n".join(finding.problem for finding in check_folder(dataset))
    for message in ["3 cases", "no label file", "noNorm", "other than 0 and 1", "validates on a", "cases z"]:
        assert message in problems
    (dataset / "dataset.json").write_text("{")
    assert "not valid JSON" in get_only_problem(dataset)


def test_truncated_file_does_not_hide_other_faults(dataset):
    path = dataset / "imagesTr/a_0000.nii.gz"
    path.write_bytes(path.read_bytes()[:-200])
    save_nifti(dataset / "imagesTr/b_0001.nii.gz", make_scan(), SHIFTED)
    truncated, shifted = check_folder(dataset)
    assert "a_0000.nii.gz" in truncated.problem and "b_0001.nii.gz" in shifted.problem


def test_label_gap_says_how_to_renumber(raw):
    dataset = save_dataset(raw / "Dataset001_Gap", {"a": make_mask(1, 4)}, labels={"liver": 1, "tumour": 4})
    (finding,) = check_folder(dataset)
    assert "0, 1, 4" in finding.problem and "Renumber 4 to 2," in finding.fix


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": {"liver": 1, "tumour": 2}}, "Background"),
        ({"labels": {"0": "background", "1": "liver", "2": "tumour"}}, "Background"),
        ({"labels": {"background": 0, "ignore": 1, "tumour": 2}}, "highest"),
        ({"labels": {"background": 0, "liver": [1, 2], "tumour": 2}}, "regions_class_order"),
        ({"numTraining": "2"}, "declares '2' cases"),
        ({"channel_names": {}}, "requires the keys channel_names"),
    ],
)
def test_dataset_json_that_nnunet_rejects(dataset, keys, message):
    update_dataset_json(dataset, **keys)
    assert message in get_only_problem(dataset)


@pytest.mark.parametrize("name", ["dataset.json", "splits_final.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_mark(dataset, name, encoding):
    (dataset / "splits_final.json").write_text(json.dumps([{"train": ["a"], "val": ["b"]}]))
    (dataset / name).write_text((dataset / name).read_text(), encoding)
    assert f"{name} has a byte order mark" in get_only_problem(dataset)


def test_label_file_with_another_extension(dataset):
    save_nifti(dataset / "labelsTr/b.nii", make_mask(1))
    (dataset / "labelsTr/b.nii.gz").unlink()
    assert "b.nii is not named as" in get_only_problem(dataset)


@pytest.mark.parametrize(
    ("image_class", "message"), [(nibabel.Nifti2Image, "cannot read"), (nibabel.Nifti1Image, "qform")]
)
def test_headers_that_simpleitk_gets_wrong(dataset, image_class, message):
    image = image_class(make_scan(99), AFFINE)
    image.set_qform(transform_affine([11, 0, 0], [-1, 1, 1]), "scanner")
    nibabel.save(image, dataset / "imagesTr/b_0001.nii.gz")
    problem = get_only_problem(dataset)
    assert "b_0001.nii.gz" in problem and message in problem
    update_dataset_json(dataset, overwrite_image_reader_writer="NibabelIO")
    assert check_folder(dataset) == []


def test_related_cases_on_both_sides_of_a_split(raw):
    cases = ["a", "b", "c", "sub-1_ses-1", "sub-1_ses-2"]
    dataset = save_dataset(raw / "Dataset001_Leak", dict.fromkeys(cases, make_mask(1)))
    save_nifti(dataset / "imagesTr/c_0000.nii.gz", make_scan(0)[::-1].astype(np.float32))
    problem = get_only_problem(dataset)
    assert "a, c are identical scans" in problem and "sub-1_ses-1, sub-1_ses-2 are scans of one patient" in problem
    (dataset / "splits_final.json").write_text(json.dumps([{"train": cases[:4], "val": cases[4:]}]))
    assert get_only_problem(dataset).startswith("sub-1_ses-1, sub-1_ses-2 are")
    (dataset / "splits_final.json").write_text(json.dumps([{"train": cases[:3], "val": cases[3:]}]))
    assert check_folder(dataset) == []


@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_2d_colour_dataset(raw, extension):
    dataset = raw / "Dataset001_Skin"
    for name in ("imagesTr", "labelsTr"):
        (dataset / name).mkdir(parents=True)
    save_dataset(dataset, {}, ["R", "G", "B"], file_ending=extension, numTraining=1)
    Image.fromarray(make_scan(shape=(12, 10, 3)).astype(np.uint8)).save(dataset / f"imagesTr/a_0000{extension}")
    labels = Image.fromarray(make_mask(1, 2)[:, :, 1])
    labels.save(dataset / f"labelsTr/a{extension}")
    assert check_folder(dataset) == []
    labels.convert("RGB").save(dataset / f"labelsTr/a{extension}")
    assert "colour or palette" in get_only_problem(dataset)
