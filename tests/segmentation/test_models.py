"""`segment` with real networks, against nnU-Net's own predictor."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from nnunetv2_mamba import segment
from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.evaluation.checkpoints import compute_weights_digest
from nnunetv2_mamba.evaluation.operating_point import LesionCriteria, OperatingPoint, write_operating_point
from nnunetv2_mamba.evaluation.probabilities import compute_confidences
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.inference.prediction import ScanPredictor
from nnunetv2_mamba.utils.errors import InputError
from tests.segmentation.scans import assert_no_identifiers, read_array, save_series
from tests.workspace import SHAPE, STORED_DIRECTORY, TRAINERS, compute_dice, edit_json

OPTIONS = {"device": "cpu", "use_mirroring": False}


@pytest.fixture
def model(tmp_path):
    name = f"{TRAINERS[0]}__tiny__3d_fullres"
    return shutil.copytree(STORED_DIRECTORY / "format_1" / TRAINERS[0], tmp_path / "export" / "Dataset001_Tiny" / name)


@pytest.fixture
def scan(source):
    sitk.WriteImage(make_phantom(5, SHAPE)[0], path := source / "Private.nii.gz")
    return path


def predict_with_nnunet(model, scan):
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), [0], "checkpoint_final.pth")
    voxels, properties = predictor.plans_manager.image_reader_writer_class().read_images([str(scan)])
    return predictor.predict_single_npy_array(voxels, properties).T


def test_an_exported_model_segments_a_dicom_series(model, scan, output, run, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "export")
    series = save_series(scan.parent / "DICOM", voxels=read_array(scan), PixelSpacing=[2, 2])
    text = run(archive, series, "-o", output, "-device", "cpu", "--disable_tta")
    (mask,) = map(read_array, output.glob("*.nii.gz"))
    assert compute_dice(mask > 0, sitk.GetArrayFromImage(make_phantom(5, SHAPE)[1]).T > 0) > 0.8
    assert text.startswith("case-") and (mask != predict_with_nnunet(model, scan)).sum() <= 2
    assert_no_identifiers(text, output)
    assert segment(model.parent, series, output, **OPTIONS)[0].status == "skipped"


def test_a_stock_model_is_selected_from_an_export_of_several(model, scan, output, tmp_path):
    stock = shutil.copytree(model, model.with_name("nnUNetTrainer__tiny__3d_fullres"))
    arguments = {
        "n_stages": 2,
        "features_per_stage": [4, 4],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": 3,
        "strides": [1, 2],
        "n_conv_per_stage": 1,
        "n_conv_per_stage_decoder": 1,
    }
    class_name = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    architecture = {"network_class_name": class_name, "arch_kwargs": arguments, "_kw_requires_import": ["conv_op"]}
    edit_json(
        stock / "plans.json", lambda plans: plans["configurations"]["3d_fullres"].update(architecture=architecture)
    )
    checkpoint = {
        "network_weights": get_network_from_plans(class_name, arguments, ["conv_op"], 1, 3).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(checkpoint, stock / "fold_0" / "checkpoint_final.pth")
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path / "export")
    with pytest.raises(InputError, match=rf"model\.zip: select one .*{model.name}.*{stock.name}"):
        segment(archive, scan, output)
    (case,) = segment(archive, scan, output, configuration=stock.name, **OPTIONS)
    expected = predict_with_nnunet(stock, scan)
    assert len(np.unique(expected)) > 1 and (read_array(case.mask) != expected).mean() < 1e-3


def test_the_operating_point_is_applied(model, scan, output):
    probabilities = ScanPredictor(model, **OPTIONS).predict_case([sitk.ReadImage(scan)], [scan]).probabilities
    threshold = float(np.quantile(probabilities[2], 0.97))
    (uncalibrated,) = segment(model, scan, output, **OPTIONS)
    plain = read_array(uncalibrated.mask)
    criteria, digests = {"lesion": LesionCriteria(threshold=threshold)}, {0: compute_weights_digest(model / "fold_0")}
    write_operating_point(OperatingPoint(criteria=criteria, weights_digests=digests), model)

    (case,) = segment(model, scan, output, **OPTIONS)
    assert case.status == "segmented" and f"probability &gt; {threshold:g}" in case.report.read_text()
    np.testing.assert_array_equal(read_array(case.mask).T == 2, probabilities[2] > threshold)
    mask, dataset = Volume.from_image(sitk.ReadImage(case.mask)), ScanPredictor(model).dataset
    expected = compute_confidences(mask, probabilities, dataset, [2])
    assert len(expected) and [lesion.confidence for lesion in case.lesions] == pytest.approx(expected)
    assert (read_array(case.mask) != plain).any()
    (case,) = segment(model, scan, output, use_operating_point=False, **OPTIONS)
    np.testing.assert_array_equal(read_array(case.mask), plain)


def test_a_scan_of_another_modality_fails_without_its_name(model, scan, output, run):
    sitk.WriteImage(sitk.ReadImage(scan) + 1024, scan)
    text = run(model, scan, "-o", output, status=1)
    assert "<input> has the intensity range" in text and not list(output.glob("*.nii.gz"))
    assert_no_identifiers(text, output)


def test_importing_the_package_loads_no_library():
    program = "import json, sys, nnunetv2_mamba; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not {"numpy", "torch", "SimpleITK", "pydicom"} & set(modules)
