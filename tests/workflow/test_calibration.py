"""Calibration and confidences through nnU-Net's own commands, on scans in several orientations."""

import shlex
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.evaluation.confidences import tabulate_lesions
from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.operating_point import read_operating_point
from tests.workflow.commands import CONVERGING_SCHEDULE, assert_segments_organ, run_prediction, run_training
from tests.workspace import edit_json, run_command

TRAINER = "PromptMambaTrainer"


def reorient_file(path, orientation, destination=None):
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), destination or path)


@pytest.mark.full
@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIO"])
def test_probabilities_line_up_with_the_masks(isolated_workspace, tmp_path, capsys, reader):
    raw, model = isolated_workspace.get_raw_directory(), isolated_workspace.get_model_directory(TRAINER)
    for path in raw.glob("*Tr/*"):
        reorient_file(path, "ALI")
    edit_json(raw / "dataset.json", lambda content: content.update(overwrite_image_reader_writer=reader))
    shutil.rmtree(isolated_workspace.get_preprocessed_directory())
    splits = '[{"train": ["phantom_000", "phantom_001", "phantom_002"], "val": ["phantom_003", "phantom_004"]}]'
    (raw / "splits_final.json").write_text(splits)
    run_command("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
    isolated_workspace.write_plans(**CONVERGING_SCHEDULE)
    run_training(TRAINER)

    command = ["calibrate", str(model), "-np", "1", "--iou-threshold", "0", "-o", str(tmp_path / "calibrated")]
    assert main(command) == 1
    _, *suggested_command = shlex.split(capsys.readouterr().err.splitlines()[-1])
    run_command(*suggested_command, "-device", "cpu")
    assert main([*command, "--organs"]) == 0
    assert_segments_organ(tmp_path / "calibrated", raw / "labelsTr")
    assert read_operating_point(model, [0]).criteria.keys() == {"organ", "lesion"}
    assert evaluate(None, model, organs=[], workers=1).froc["organ"].mean_recall > 0

    [scan], scans = (raw / "imagesTs").iterdir(), tmp_path / "scans"
    scans.mkdir()
    for orientation in ("RAS", "SLP"):
        reorient_file(scan, orientation, scans / f"{orientation}_0000.nii.gz")
    run_prediction(TRAINER, scans, tmp_path / "predicted", "--save_probabilities")
    table = tabulate_lesions(tmp_path / "predicted", workers=1)
    expected, actual = ([row.confidence for row in table.lesions if row.case == case] for case in ("RAS", "SLP"))
    assert not table.notes and expected[0] > 0.5
    np.testing.assert_allclose(actual, expected, atol=1e-4)
