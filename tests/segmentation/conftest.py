import json

import numpy as np
import pytest
import SimpleITK as sitk

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.inference import prediction
from tests.segmentation.scans import make_model
from tests.workspace import ROOT_VARIABLES


@pytest.fixture(autouse=True)
def unset_nnunet_variables(monkeypatch):
    for name in ROOT_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def network_inputs(monkeypatch):
    """Replaces the network by thresholds, so that the expected mask is exact. Collects each call's images."""
    calls = []

    class ThresholdPredictor:
        def __init__(self, model_directory, folds, **_):
            self.folds, self.plans = folds or [0], json.loads((model_directory / "plans.json").read_text())

        def predict_case(self, images, paths, probability_channels):
            calls.append(list(images))
            voxels = sitk.GetArrayFromImage(images[0])
            lesion = np.where(voxels > 200, voxels / 400, 0).astype(np.float32)
            organ = (1 - lesion) * (voxels > 50)
            probabilities = np.stack([1 - organ - lesion, organ, lesion])
            labels = sitk.GetImageFromArray(probabilities.argmax(0).astype(np.uint8))
            labels.CopyInformation(images[0])
            return prediction.Prediction(labels, probabilities[probability_channels or slice(None)])

    monkeypatch.setattr(prediction, "ScanPredictor", ThresholdPredictor)
    return calls


@pytest.fixture
def model(tmp_path, network_inputs):
    return make_model(tmp_path / "model")


@pytest.fixture
def source(tmp_path):
    """Like every input's path in these tests, it names the patient."""
    (directory := tmp_path / "Müller, Private (4711) [export]").mkdir()
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def run(capfd):
    """Run `segment`, check its exit status, and return all that it printed."""

    def run_segment(*arguments, status=0):
        actual = main(["segment", *map(str, arguments)])
        text = "".join(capfd.readouterr())
        assert actual == status, text
        return text

    return run_segment
