"""The stored operating point follows the model's weights through nnU-Net's export and conversion."""

import json
import shutil

import pytest
import torch
from nnunetv2.model_sharing.model_export import export_pretrained_model
from nnunetv2.model_sharing.model_import import install_model_from_zip_file

from nnunetv2_mamba.evaluation.checkpoints import compute_weights_digest
from nnunetv2_mamba.evaluation.operating_point import (
    OPERATING_POINT_KEY,
    LesionCriteria,
    OperatingPoint,
    read_operating_point,
    write_operating_point,
)
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import save_json
from tests.workflow.commands import install_stored_model
from tests.workspace import STORED_DIRECTORY, edit_json, load_predictor, requires_nnunet_2_9

STORED_MODEL = STORED_DIRECTORY / "format_1" / "PromptMambaTrainer"


@pytest.fixture
def calibrated_model(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    model = install_stored_model(STORED_MODEL)
    criteria = {"lesion": LesionCriteria(threshold=0.3, min_volume_mm3=20, organ="organ")}
    point = OperatingPoint(criteria=criteria, weights_digests={0: compute_weights_digest(model / "fold_0")})
    write_operating_point(point, model)
    return model, point


def test_an_uncalibrated_model_has_no_point():
    assert read_operating_point(STORED_MODEL, [0]) is None


def test_the_point_survives_export_to_a_zip(calibrated_model, tmp_path):
    model, point = calibrated_model
    for name in ("dataset_fingerprint.json", "fold_0/validation/summary.json", "fold_0/progress.png"):
        save_json(model / name, {})
    archive = str(tmp_path / "model.zip")
    export_pretrained_model(model.parent.name, archive, ["3d_fullres"], STORED_MODEL.name, "tiny", [0])
    shutil.rmtree(model)
    install_model_from_zip_file(archive)
    assert read_operating_point(model, [0]) == point
    plans = load_predictor(model).plans_manager.plans
    assert json.loads((STORED_MODEL / "plans.json").read_text()).items() <= plans.items()


@requires_nnunet_2_9
def test_the_point_survives_safetensors_and_half_precision(calibrated_model):
    from nnunetv2.utilities.checkpoints import load_checkpoint_file, save_checkpoint_file

    model, point = calibrated_model
    path = model / "fold_0/checkpoint_final.pth"
    checkpoint = load_checkpoint_file(str(path))
    weights = checkpoint["network_weights"]
    weights.update({key: tensor.half() for key, tensor in weights.items() if tensor.ndim > 1})
    save_checkpoint_file(checkpoint, str(path.with_suffix(".safetensors")))
    path.unlink()
    assert read_operating_point(model, [0], path.name) == point


def test_other_weights_are_rejected(calibrated_model):
    model, _ = calibrated_model
    checkpoint = torch.load(model / "fold_0/checkpoint_final.pth", weights_only=False)
    next(iter(checkpoint["network_weights"].values())).add_(0.01)
    torch.save(checkpoint, model / "fold_0/checkpoint_best.pth")
    with pytest.raises(InputError, match=r"checkpoint_best has other weights.*calibrate"):
        read_operating_point(model, ["0"], "checkpoint_best")
    with pytest.raises(InputError, match="no such checkpoint"):
        read_operating_point(model, [0], "checkpoint_latest")


def test_a_fold_outside_the_calibration_logs_a_warning(calibrated_model, caplog):
    model, point = calibrated_model
    assert read_operating_point(model, ["all"]) == point
    assert "chosen on folds 0, and has not been tested with fold all" in caplog.text


def test_a_newer_format_is_rejected(calibrated_model):
    model, _ = calibrated_model
    edit_json(model / "plans.json", lambda plans: plans[OPERATING_POINT_KEY].update(format_version=2))
    with pytest.raises(InputError, match="format_version"):
        read_operating_point(model, [0])
