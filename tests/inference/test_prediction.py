"""`ScanPredictor` against nnU-Net's own predictor, reader and resampling."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.inference import streaming
from nnunetv2_mamba.inference.prediction import ScanPredictor, _find_largest_channel
from nnunetv2_mamba.io.geometry import is_same_grid
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import ROOT_VARIABLES, SHAPE, STORED_DIRECTORY, TRAINERS, edit_json, requires_nnunet_2_9

MODEL = STORED_DIRECTORY / "format_1" / TRAINERS[0]
PATHS = [Path("scan.nii.gz")]
REGIONS = {"labels": {"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3}, "regions_class_order": [1, 2, 3]}


def make_scan(shape=(11, 40, 37), spacing=(1.7, 1.9, 3.7)):
    """With a border of zeros, which nnU-Net crops."""
    scan = sitk.ConstantPad(make_phantom(5, shape)[0], (3, 0, 1), (1, 2, 0))
    scan.SetSpacing(spacing)
    return scan


def write_stock_model(directory, configuration_changes=None, dataset_changes=None, num_axes=3):
    """Two folds of a U-Net with random weights, whose plans transpose the axes."""
    plans, dataset_json = (json.loads((MODEL / name).read_text()) for name in ("plans.json", "dataset.json"))
    architecture = {
        "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "arch_kwargs": {"n_stages": 2, "features_per_stage": 4, "conv_op": f"torch.nn.Conv{num_axes}d"}
        | {"kernel_sizes": 3, "strides": [1, 2], "n_conv_per_stage": 1, "n_conv_per_stage_decoder": 1},
        "_kw_requires_import": ["conv_op"],
    }
    geometry = {"patch_size": [16, 16, 16][:num_axes], "spacing": [2.5, 2, 3][:num_axes]}
    plans["configurations"]["3d_fullres"] |= geometry | {"architecture": architecture} | (configuration_changes or {})
    plans |= {"transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]} if num_axes == 3 else {}
    for fold in range(2):
        checkpoint = {
            "network_weights": get_network_from_plans(*architecture.values(), 1, 3).state_dict(),
            "trainer_name": "nnUNetTrainer",
            "init_args": {"configuration": "3d_fullres"},
            "inference_allowed_mirroring_axes": (0, 1),
        }
        (directory / f"fold_{fold}").mkdir(parents=True)
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset_json | (dataset_changes or {})))
    return directory


def predict_plainly(model_directory, scan, tmp_path, folds=(0,), use_mirroring=True):
    """The labels and probabilities of nnU-Net's predictor, with its own resampling, for a scan in LPS."""
    predictor = nnUNetPredictor(use_mirroring=use_mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_directory), folds, "checkpoint_final.pth")
    predictor.configuration_manager = ConfigurationManager(predictor.configuration_manager.configuration)
    sitk.WriteImage(scan, tmp_path / "scan.nrrd")
    voxels, properties = SimpleITKIO().read_images([str(tmp_path / "scan.nrrd")])
    return predictor.predict_single_npy_array(voxels, properties, save_or_return_probabilities=True)


def assert_same_prediction(actual, expected_labels, expected_probabilities):
    labels = sitk.GetArrayFromImage(actual.labels)
    expected_labels = expected_labels.reshape(labels.shape)  # nnU-Net gives a 2D image one slice
    expected_probabilities = expected_probabilities.reshape(-1, *labels.shape)
    assert np.sort(np.bincount(expected_labels.ravel()))[-2] > 100
    assert (labels != expected_labels).sum() <= 0.001 * (expected_labels > 0).sum()
    assert np.abs(actual.probabilities - expected_probabilities).mean() < 1e-4


@pytest.fixture(scope="module")
def predictor():
    return ScanPredictor(MODEL, device="cpu", use_mirroring=False)


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "model")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_stored_model_predicts_as_with_nnunets_predictor(trainer, tmp_path, monkeypatch):
    for variable in ROOT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)  # importing it would fail
    model_directory, scan = STORED_DIRECTORY / "format_1" / trainer, make_scan((11, 32, 29))
    actual = ScanPredictor(model_directory, device="cpu").predict_case([scan], PATHS)
    assert_same_prediction(actual, *predict_plainly(model_directory, scan, tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_axes": 2},
        {"configuration_changes": {"spacing": [2, 7, 2]}},  # thick slices along a transposed axis
        {"configuration_changes": {"normalization_schemes": ["ZScoreNormalization"], "use_mask_for_norm": [True]}},
        {"dataset_changes": REGIONS},
    ],
    ids=["3d", "2d", "anisotropic", "masked normalisation", "regions"],
)
def test_a_stock_model_predicts_as_with_nnunets_predictor(options, tmp_path):
    model_directory, scan = write_stock_model(tmp_path / "model", **options), make_scan()
    actual = ScanPredictor(model_directory, device="cpu").predict_case([scan], PATHS)
    assert_same_prediction(actual, *predict_plainly(model_directory, scan, tmp_path, folds=(0, 1)))


def test_a_2d_image_gives_a_2d_prediction(tmp_path):
    model_directory, scan = write_stock_model(tmp_path / "model", num_axes=2), make_scan()[:, :, 5]
    actual = ScanPredictor(model_directory, device="cpu").predict_case([scan], PATHS)
    assert is_same_grid(actual.labels, scan) and actual.probabilities.shape == (3, *scan.GetSize()[::-1])
    assert_same_prediction(actual, *predict_plainly(model_directory, scan, tmp_path, folds=(0, 1)))


@requires_nnunet_2_9
@pytest.mark.parametrize("num_axes", [2, 3])
def test_large_logits_are_streamed(num_axes, tmp_path, monkeypatch):
    model_directory = write_stock_model(tmp_path / "model", num_axes=num_axes)
    edit_json(model_directory / "plans.json", lambda plans: plans.update(mamba_orientation="LPS"))
    predictor, scan = ScanPredictor(model_directory, device="cpu"), sitk.DICOMOrient(make_scan(), "PIR")
    expected = predictor.predict_case([scan], PATHS)
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "MAX_LOGIT_BYTES", 0)
        patch.setattr(predictor._predictor, "predict_logits_from_preprocessed_data", None)
        actual = predictor.predict_case([scan], PATHS)
    # Streaming rounds differently, and random weights leave many voxels near a tie.
    assert np.mean(sitk.GetArrayFromImage(actual.labels == expected.labels)) > 0.995
    assert np.abs(actual.probabilities - expected.probabilities).mean() < 1e-3
    np.testing.assert_array_equal(predictor.predict_case([scan], PATHS).probabilities, expected.probabilities)


def test_a_cascade_is_rejected(tmp_path):
    model_directory = write_stock_model(tmp_path / "model", {"previous_stage": "3d_lowres"})
    with pytest.raises(InputError, match="needs the masks of '3d_lowres'"):
        ScanPredictor(model_directory)


def test_every_orientation_gives_the_same_prediction_in_physical_space(predictor, tmp_path):
    expected_labels, expected_probabilities = predict_plainly(MODEL, make_scan(), tmp_path, use_mirroring=False)
    for orientation in ("LPS", "RAS", "SLA", "PIR"):

        def reorient(array, orientation=orientation):
            image = sitk.GetImageFromArray(np.ascontiguousarray(array))
            return sitk.GetArrayFromImage(sitk.DICOMOrient(image, orientation))

        scan = sitk.DICOMOrient(make_scan(), orientation)
        actual = predictor.predict_case([scan], PATHS)
        assert is_same_grid(actual.labels, scan)
        assert_same_prediction(actual, reorient(expected_labels), np.stack(list(map(reorient, expected_probabilities))))


def test_tied_logits_give_the_first_class_like_argmax():
    logits = torch.randint(-2, 3, (300, 500)) * torch.rand(500)
    for num_classes in (2, 3, 300):
        np.testing.assert_array_equal(
            _find_largest_channel(logits[:num_classes]), logits[:num_classes].numpy().argmax(0)
        )


def test_only_the_requested_probabilities_are_returned(predictor):
    expected = predictor.predict_case([make_scan(SHAPE)], PATHS)
    for channels in ([2, 0], []):
        actual = predictor.predict_case([make_scan(SHAPE)], PATHS, probability_channels=channels)
        np.testing.assert_array_equal(actual.probabilities, expected.probabilities[channels])
        np.testing.assert_array_equal(*(sitk.GetArrayFromImage(each.labels) for each in (actual, expected)))
    with pytest.raises(InputError, match=r"probability_channels=\[3\], but the model's channels are 0 to 2"):
        predictor.predict_case([make_scan(SHAPE)], PATHS, probability_channels=[3])


def test_an_invalid_case_is_rejected(predictor):
    scan = make_scan(SHAPE)
    with pytest.raises(InputError, match=r"scan\.nii\.gz has the intensity range"):
        predictor.predict_case([scan + 1024], PATHS)
    with pytest.raises(InputError, match=r"found 2 channel"):
        predictor.predict_case([scan, scan], PATHS * 2)
    with pytest.raises(InputError, match=r"second is on a different grid from first"):
        predictor.predict_case([scan, scan[1:]], [Path("first"), Path("second")])


def test_folds_default_to_those_with_the_checkpoint(model_directory):
    shutil.copytree(model_directory / "fold_0", model_directory / "fold_all")
    (model_directory / "fold_1").mkdir()
    assert ScanPredictor(model_directory).folds == [0]
    with pytest.raises(InputError, match=r"folds that have checkpoint_final are \[0, 'all'\], but \[1\] were"):
        ScanPredictor(model_directory, folds=["1"])
    shutil.rmtree(model_directory / "fold_0")
    assert ScanPredictor(model_directory, checkpoint="checkpoint_final.safetensors").folds == ["all"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint": "checkpoint_best"}, "folds that have checkpoint_best are none"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"device": "meta"}, "Unknown device 'meta'"),
        ({"device": "cuda:99"}, "cuda:99 is unavailable"),
    ],
)
def test_an_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        ScanPredictor(MODEL, **options)


def test_a_damaged_checkpoint_is_rejected(model_directory):
    path = model_directory / "fold_0" / "checkpoint_final.pth"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot be loaded"):
        ScanPredictor(model_directory)


def test_a_users_trainer_builds_its_own_network_despite_a_similar_name(tmp_path):
    model = shutil.copytree(STORED_DIRECTORY / "format_1" / "PromptMambaTrainer", tmp_path / "model")
    (path,) = model.glob("fold_0/*.pth")
    torch.save(torch.load(path, weights_only=False) | {"trainer_name": "PromptMambaTrainer_custom"}, path)
    with pytest.raises(InputError, match="PromptMambaTrainer_custom"):  # nnU-Net looks for it, and it is absent
        ScanPredictor(model)
