"""nnU-Net 2.9's streaming predictor gives the masks of nnUNetv2_predict, or an error."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.utils.errors import InputError
from tests.workflow.commands import (
    CONVERGING_SCHEDULE,
    assert_segments_organ,
    install_stored_model,
    read_masks,
    run_prediction,
    run_training,
)
from tests.workspace import SHAPE, STORED_DIRECTORY, TRAINERS, load_predictor, requires_nnunet_2_9

pytestmark = requires_nnunet_2_9
STREAMING = "nnUNetv2_predict_streaming"
BOTH_TRAINERS = [TRAINERS[0], pytest.param(TRAINERS[1], marks=pytest.mark.full)]


def write_scans(directory, orientations):
    directory.mkdir()
    for orientation in orientations:
        scan = make_phantom(5, SHAPE)[0]
        scan.SetSpacing((1.9, 2.1, 4.2))  # so that the prediction is resampled
        sitk.WriteImage(sitk.DICOMOrient(scan, orientation), directory / f"{orientation}_0000.nii.gz")
    return directory


def assert_equal_up_to_rounding(actual, expected):
    assert actual.keys() == expected.keys()
    for case, mask in expected.items():
        assert mask.any() and np.mean(actual[case] == mask) > 0.999


def predict_without_streaming(model_directory, scan_directory, output_directory):
    output_directory.mkdir()
    scans = [[str(path)] for path in scan_directory.iterdir()]
    load_predictor(model_directory).predict_from_files_sequential(scans, str(output_directory))
    return read_masks(output_directory)


@pytest.mark.parametrize("trainer", BOTH_TRAINERS)
def test_a_directory_of_scans_in_any_orientation(workspace, tmp_path, trainer):
    model_directory = install_stored_model(STORED_DIRECTORY / "format_2" / trainer)
    scans = write_scans(tmp_path / "scans", ["LPS", "PIR"])
    run_prediction(trainer, scans, tmp_path / "streamed", command=STREAMING)
    expected = predict_without_streaming(model_directory, scans, tmp_path / "expected")
    assert_equal_up_to_rounding(read_masks(tmp_path / "streamed"), expected)


@pytest.mark.parametrize("trainer", BOTH_TRAINERS)
def test_a_format_1_model_writes_only_the_masks_in_its_orientation(workspace, tmp_path, trainer):
    model_directory = install_stored_model(STORED_DIRECTORY / "format_1" / trainer)
    scans = write_scans(tmp_path / "scans", ["LPS", "PIR"])
    output = run_prediction(trainer, scans, tmp_path / "streamed", command=STREAMING, expect_failure=True)
    assert "PIR.nii.gz was not written" in output and "trained in LPS" in output
    expected = predict_without_streaming(model_directory, scans, tmp_path / "expected")
    assert_equal_up_to_rounding(read_masks(tmp_path / "streamed"), {"LPS": expected["LPS"]})


def test_a_single_case_is_reoriented_and_validated(tmp_path):
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming

    model_directory, scans = STORED_DIRECTORY / "format_1" / TRAINERS[0], write_scans(tmp_path / "scans", ["PIR"])
    predictor = nnUNetPredictorStreaming(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_directory), [0])
    path = scans / "PIR_0000.nii.gz"
    predictor.predict_from_files_streaming([[str(path)]], str(tmp_path / "streamed"))
    expected = predict_without_streaming(model_directory, scans, tmp_path / "expected")
    assert_equal_up_to_rounding(read_masks(tmp_path / "streamed"), expected)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="truncated"):
        predictor.predict_from_files_streaming([[str(path)]], str(tmp_path / "streamed"))


@pytest.mark.full
@pytest.mark.parametrize("trainer", TRAINERS)
def test_streaming_validation_gives_the_stock_validations_masks(workspace, trainer):
    workspace.write_plans(**CONVERGING_SCHEDULE)
    assert "streaming" in run_training(f"{trainer}_SV").lower().rpartition("training done")[2]
    streamed = workspace.get_model_directory(f"{trainer}_SV")
    assert_segments_organ(streamed / "fold_0" / "validation", workspace.get_raw_directory() / "labelsTr")
    expected = read_masks(streamed / "fold_0" / "validation")

    streamed.rename(workspace.get_model_directory(trainer))
    for path in workspace.get_model_directory(trainer).glob("fold_0/validation/*"):
        path.unlink()
    stock = workspace.create_trainer(trainer)
    maybe_load_checkpoint(stock, False, True)
    stock.perform_actual_validation()
    assert_equal_up_to_rounding(read_masks(workspace.get_model_directory(trainer) / "fold_0" / "validation"), expected)
