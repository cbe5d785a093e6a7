import re
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from PIL import Image
from pytest import approx

from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import (
    CUBE,
    LABELS,
    make_blob_mask,
    make_box_mask,
    make_image,
    read_csv,
    run_command,
    save_images,
    save_json,
)

PATH_ARGUMENTS = ("list_of_lists_or_source_folder", "output_folder_or_list_of_truncated_output_files")


def test_command_writes_all_four_files(directories, tmp_path, capsys):
    save_images(tmp_path / "raw/imagesTr", {f"{case}_0000": make_box_mask(CUBE, value=200) for case in "abc"})
    output = tmp_path / "out"
    assert run_command("evaluate", *directories, "-o", output, "--workers", 2) == 0
    assert "1 of 3" in capsys.readouterr().out
    rows = read_csv(output / "cases.csv")
    assert ",".join(rows[0]) == (
        "case,label,dice,iou,precision,recall,hd95_mm,lesion_precision,lesion_recall,lesion_f1,reference_lesions,"
        "detected_lesions,false_positives,reference_voxels,reference_cm3,predicted_cm3,fold,source,"
        "nsd,detected_any_overlap,detected_iou_0_1,detected_iou_0_5,is_organ,hd95_is_penalty"
    )
    assert [(row["case"], row["label"], row["dice"], row["lesion_f1"]) for row in rows] == [
        ("a", "lesion", "1", "1"),
        ("b", "lesion", "0", "0"),
        ("c", "lesion", "", ""),
    ]
    assert [row["status"] for row in read_csv(output / "lesions.csv")] == ["detected", "missed", "missed"]
    summary = load_summary(output)
    assert summary == evaluate(*directories, workers=1)
    result = summary.labels["lesion"]
    assert (result.means["dice"].mean, result.means["dice"].cases, result.empty_predictions) == (0.5, 2, 1)
    assert result.means["hd95_mm"].mean == approx(np.linalg.norm([36, 16, 10]) / 2)
    assert result.pooled["lesion_recall"].mean == result.by_size[0].recall.mean == approx(1 / 3)

    assert run_command("evaluate", *directories, "-o", output) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_regions_and_ignore_label_agree_with_nnunet(tmp_path):
    regions = {"whole": [1, 2], "core": 2}
    save_json(tmp_path / "dataset.json", {"labels": {"background": 0, **regions, "ignore": 3}})
    reference = np.where(make_blob_mask(2), 3, make_blob_mask(0) + make_blob_mask(0, fraction=0.05)).astype(np.uint8)
    prediction = np.roll(make_blob_mask(0) + make_blob_mask(0, fraction=0.07), 1, 1)
    pair = [
        save_images(tmp_path / name, {"a": array}) for name, array in [("true", reference), ("predicted", prediction)]
    ]
    stock = compute_metrics(*(str(directory / "a.nii.gz") for directory in pair), SimpleITKIO(), [(1, 2), 2], 3)
    for actual, expected in zip(evaluate(*pair).cases, stock["metrics"].values(), strict=True):
        assert (actual.dice, actual.iou) == approx((expected["Dice"], expected["IoU"]))
        assert (actual.precision, actual.recall) == approx(
            [expected["TP"] / expected[key] for key in ("n_pred", "n_ref")]
        )


@pytest.mark.parametrize(("extension", "orientation"), [(".nrrd", "PIR"), (".mha", "SAL"), (".nii", "RAS")])
def test_format_type_and_axis_order_change_nothing(tmp_path, extension, orientation):
    prediction = np.roll(make_blob_mask(0), 1, 2)
    reference = save_images(tmp_path / "true", {"a": make_blob_mask(0)}, oblique=True)
    plain = evaluate(reference, save_images(tmp_path / "plain", {"a": prediction}, oblique=True))
    reoriented = sitk.DICOMOrient(make_image(prediction.astype(np.float32), oblique=True), orientation)
    assert evaluate(reference, save_images(tmp_path / "other", {"a": reoriented}, extension)).cases == plain.cases


@pytest.mark.parametrize(
    ("name", "case", "cause"),
    [
        ("b", None, r"no prediction for b\.nii\.gz"),
        ("d", make_box_mask(), r"no reference for d\.nii\.gz"),
        ("b", make_box_mask(shape=(12, 16, 21)), r"b\.nii\.gz is on a different grid.*size"),
        ("b", make_box_mask(CUBE) * 0.8, r"b\.nii\.gz.*probabilities"),
        ("b", make_box_mask(CUBE, value=255), r"b\.nii\.gz: contains the value 255"),
    ],
)
def test_bad_case_is_named_and_nothing_is_written(directories, tmp_path, capsys, name, case, cause):
    if case is None:
        (directories[1] / f"{name}.nii.gz").unlink()
    else:
        save_images(directories[1], {name: case})
    assert run_command("evaluate", *directories, "-o", tmp_path / "out", "--workers", 1) == 1
    assert re.search(cause, capsys.readouterr().err)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["predicted", "raw"]


def test_skipped_cases_are_noted(directories):
    (directories[1] / "b.nii.gz").unlink()
    assert "Only 2 of the 3" in evaluate(*directories, predicted_only=True, workers=1).notes[0]


def test_names_stay_text(tmp_path):
    names = ["=SUM(1,2)", "<img src=x onerror=alert(1)>", 'Zoë "{{7}}"']
    directory = save_images(tmp_path / "masks", {name: make_box_mask(CUBE)[3] for name in names})
    label = r"@$\frac$<b>"
    assert (
        run_command("evaluate", directory, directory, "-o", tmp_path / "out", "--labels", f"{label}=1", "-np", 1) == 0
    )
    for table in ("cases.csv", "lesions.csv"):
        rows = read_csv(tmp_path / "out" / table)
        assert {row["case"] for row in rows} == {"'=SUM(1,2)", *names[1:]}
        assert rows[0]["label"] == f"'{label}"
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x" in page and "<img src=x" not in page and "$<b>" not in page


def test_without_dataset_json_every_value_gets_a_row_in_every_case(tmp_path):
    reference = save_images(tmp_path / "true", {"a": make_box_mask(CUBE, value=10), "b": make_box_mask(CUBE, value=2)})
    summary = evaluate(
        reference,
        save_images(tmp_path / "predicted", {"a": make_box_mask(), "b": make_box_mask(CUBE, value=2)}),
        workers=1,
    )
    assert [(row.case, row.label, row.dice) for row in summary.cases] == [
        ("a", "2", None),
        ("a", "10", 0),
        ("b", "2", 1),
        ("b", "10", None),
    ]


def test_decathlon_labels_and_a_byte_order_mark_are_read(directories):
    text = '{"labels": {"0": "background", "1": "Läsion"}}'
    (directories[0].parent / "dataset.json").write_text(text, encoding="utf-8-sig")
    assert evaluate(*directories, workers=1).label_values == {"Läsion": (1,)}


def test_json_files_above_the_predictions_count_only_in_a_model_directory(tmp_path):
    references = save_images(tmp_path / "raw/labelsTr", {"a": make_box_mask(CUBE)})
    predictions = save_images(tmp_path / "other/predicted", {"a": make_box_mask(CUBE)})
    save_json(tmp_path / "other/plans.json", {"dataset_name": "Dataset001_X"})
    save_json(tmp_path / "other/dataset.json", {"labels": LABELS})
    assert list(evaluate(references, predictions).labels) == ["1"]
    (tmp_path / "other/fold_0").mkdir()
    assert list(evaluate(references, predictions).labels) == ["lesion"]


def test_model_that_numbers_its_labels_differently_is_rejected(directories):
    save_json(directories[1] / "dataset.json", {"labels": {"background": 0, "organ": 1, "lesion": 2}})
    with pytest.raises(InputError, match=r"'lesion' as \[1\] .* but \[2\]"):
        evaluate(*directories)


def test_label_that_no_dataset_or_file_has_is_rejected(directories):
    with pytest.raises(InputError, match="'tumour' the value 2"):
        evaluate(*directories, labels={"tumour": 2}, workers=1)
    assert evaluate(*directories, labels={"all": [1, 2]}, workers=1).labels["all"].means["dice"].mean == 0.5


def test_nan_in_a_prediction_is_rejected(directories):
    image = nibabel.load(directories[1] / "a.nii.gz")
    voxels = image.get_fdata()
    voxels[3, 3, 3] = np.nan
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), directories[1] / "a.nii.gz")
    with pytest.raises(InputError, match=r"a\.nii\.gz: .*NaN"):
        evaluate(*directories, workers=1)


@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_2d_dataset_agrees_with_nnunet(tmp_path, extension):
    mask = make_blob_mask(0, (50, 60), smoothness=3)
    colour_scan = np.random.default_rng(0).integers(0, 256, (*mask.shape, 3), np.uint8)
    paths = [tmp_path / f"{name}{extension}" for name in ("labelsTs/a", "predicted/a", "imagesTs/a_0000")]
    for path, array in zip(paths, [mask, np.roll(mask, 2, 1), colour_scan], strict=True):
        path.parent.mkdir()
        Image.fromarray(array).save(path)
    summary = evaluate(paths[0].parent, paths[1].parent, tmp_path / "out")
    expected = compute_metrics(str(paths[0]), str(paths[1]), NaturalImage2DIO(), [1])["metrics"][1]
    assert (summary.cases[0].dice, summary.cases[0].hd95_mm) == approx((expected["Dice"], 2))
    assert len(summary.notes) == 1 and "no pixel size" in summary.notes[0]  # and none about a missing scan


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("{root}/scans", "{root}/predicted"),
        ("scans", "./predicted/"),
        ("../scans", "../predicted"),
        ("../scans", "."),
        ([["scans/a_0000.nii.gz"]], ["predicted/a"]),
        ("scans", "{root}/predicted"),
    ],
)
def test_oracle_prompts_of_the_predicted_scans_are_declared(directories, tmp_path, source, output):
    save_json(directories[1] / "dataset.json", {"labels": LABELS, "prompt_channel": 1})
    save_json(tmp_path / "scans/prompts.json", {"prompt_is_oracle": True})
    before = evaluate(*directories, workers=1)
    assert not before.prompt_is_oracle and "unknown whether" in before.notes[0]
    paths = (path.format(root=tmp_path) if isinstance(path, str) else path for path in (source, output))
    save_json(directories[1] / "predict_from_raw_data_args.json", dict(zip(PATH_ARGUMENTS, paths, strict=True)))
    after = evaluate(*directories, workers=1)
    assert after.prompt_is_oracle and "Oracle prompts" in after.notes[0]


def test_a_relative_input_is_resolved_in_the_predictions_working_directory(directories, tmp_path, monkeypatch):
    save_json(directories[1] / "dataset.json", {"labels": LABELS, "prompt_channel": 1})
    save_json(tmp_path / "scans/prompts.json", {"prompt_channel": 1})
    save_json(tmp_path / "other/scans/prompts.json", {"prompt_is_oracle": True})
    monkeypatch.chdir(tmp_path / "other")
    record = directories[1] / "predict_from_raw_data_args.json"
    save_json(record, dict(zip(PATH_ARGUMENTS, ["scans", "predicted"], strict=True)))
    summary = evaluate(*directories, workers=1)
    assert not summary.prompt_is_oracle and not any("unknown whether" in note for note in summary.notes)
    # With an absolute output the working directory is unknown, so scans without an oracle prove nothing.
    monkeypatch.chdir(tmp_path)
    save_json(record, dict(zip(PATH_ARGUMENTS, ["scans", str(directories[1])], strict=True)))
    assert "unknown whether" in evaluate(*directories, workers=1).notes[0]


def test_oracle_prompts_of_the_dataset_are_declared(directories, tmp_path):
    save_json(directories[1] / "dataset.json", {"labels": LABELS, "prompt_is_oracle": True})
    assert evaluate(*directories, tmp_path / "out", workers=1).prompt_is_oracle
    assert "Oracle prompts: the dataset" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_help_loads_no_heavy_library():
    modules = ", ".join(f"nnunetv2_mamba.cli.{name}" for name in ("evaluate", "compare", "lesions", "perturb"))
    assert (
        subprocess.run([sys.executable, "-c", f"import sys, {modules}; exit('numpy' in sys.modules)"]).returncode == 0
    )
