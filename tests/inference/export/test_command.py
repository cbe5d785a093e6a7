"""The `export` command, on the stored models."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import SimpleITK as sitk
import torch

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.datasets.phantoms import make_phantom, write_phantoms
from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.inference.export import exporter
from nnunetv2_mamba.inference.prediction import ScanPredictor
from nnunetv2_mamba.io.model_directory import read_fold_record
from tests.inference.export.helpers import assert_standard_operators, list_nodes, read_metadata, run_model
from tests.workspace import SHAPE, STORED_DIRECTORY, TRAINERS, compute_dice, edit_json, load_predictor, rewrite_image

ROOT = Path(__file__).parents[3]
MODEL = STORED_DIRECTORY / "format_2" / TRAINERS[0]
PATIENT = "Erika_Mustermann"


def run_export(model_directory, output, *options):
    return main(["export", str(model_directory), "-o", str(output), *map(str, options)])


def get_case_options(dataset, split="Ts"):
    return ["--images", dataset / f"images{split}", "--references", dataset / f"labels{split}"]


def read_dice_rows(output):
    return {
        match[0]: list(map(float, match[1:])) for match in re.findall(r"(organ|lesion) +(\S+) +(\S+) +(\S+)", output)
    }


def assert_same_logits(model, model_directory):
    image = torch.from_numpy(np.load(model_directory / "expected.npz")["image"])[None]
    with torch.no_grad():
        expected = load_predictor(model_directory).network.eval()(image)
    torch.testing.assert_close(run_model(model, image), expected, rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export") / "Dataset001_Tiny"
    write_phantoms(directory, 5, 2, SHAPE)
    return directory


@pytest.fixture(scope="module")
def exported_path(tmp_path_factory):
    """Of a model whose path, dataset name and dataset.json name a patient."""
    directory = shutil.copytree(MODEL, tmp_path_factory.mktemp("export") / PATIENT)
    edit_json(directory / "dataset.json", lambda content: content.update(case_patients={"a": PATIENT}, name=PATIENT))
    edit_json(directory / "plans.json", lambda content: content.update(dataset_name=f"Dataset001_{PATIENT}"))
    assert run_export(directory, directory / "new" / "model.onnx") == 0
    return directory / "new" / "model.onnx"


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(MODEL, tmp_path / "model")


@pytest.fixture
def cached_conversion(exported_path, monkeypatch):
    """Every network converts to MODEL's graph, which saves the exporter's ten seconds."""
    monkeypatch.setattr(exporter, "convert_network", lambda *_: onnx.load(exported_path))


@pytest.fixture
def assert_rejected(tmp_path, capsys):
    def check_export(message, model_directory, *options, name="model.onnx"):
        assert run_export(model_directory, tmp_path / "output" / name, *options) == 1
        assert message in capsys.readouterr().err and not list(tmp_path.glob("output/*"))

    return check_export


def test_the_file_is_standard_onnx_with_the_networks_logits(exported_path):
    model = onnx.load(exported_path)
    onnx.checker.check_model(model, full_check=True)
    assert_standard_operators(model)
    assert_same_logits(model, MODEL)
    assert list(exported_path.parent.iterdir()) == [exported_path]


def test_the_metadata_describes_the_model_and_is_documented(exported_path):
    metadata = read_metadata(onnx.load(exported_path))
    statistics = {"clip_min": 31, "clip_max": 144, "mean": pytest.approx(99.4176), "std": pytest.approx(22.6785)}
    assert metadata == {
        "format_version": 1,
        "network": "PromptMambaAF",
        "precision": "float32",
        "orientation": "RAS",
        "transpose_forward": [0, 1, 2],
        "spacing": [4, 2, 2],
        "patch_size": [8, 32, 32],
        "channels": [{"name": "CT", "normalization": "CTNormalization", "use_mask_for_norm": False} | statistics],
        "prompt_channel": None,
        "prompt_is_oracle": False,
        "labels": {"background": 0, "organ": 1, "lesion": 2},
        "activation": "softmax",
        "regions_class_order": None,
        "mirror_axes": [0, 1, 2],
    }
    assert all(f"`{key}`" in (ROOT / "docs" / "export.md").read_text() for key in metadata)


def test_the_file_names_no_patient_case_or_path(exported_path):
    content, cases = exported_path.read_bytes(), read_fold_record(MODEL / "fold_0").training_cases
    assert [text for text in (PATIENT, *cases, str(ROOT), sys.prefix, '.py"') if text.encode() in content] == []


@pytest.mark.parametrize(
    ("shape", "spacing", "axes", "min_dice"),
    [
        pytest.param((10, 40, 40), (1.6, 1.6, 3.2), [0, 1, 2], 0.995, id="one tile"),
        pytest.param((20, 40, 20), (1.6, 1.6, 3.2), [2, 0, 1], 0.995, id="one transposed tile"),
        pytest.param((12, 45, 37), (1.8, 1.8, 3.6), [0, 1, 2], 0.93, id="tiles without nnU-Net's Gaussian"),
    ],
)
def test_the_documented_consumer_segments_like_the_predictor(
    cached_conversion, model_directory, tmp_path, monkeypatch, shape, spacing, axes, min_dice
):
    transposition = {"transpose_forward": axes, "transpose_backward": np.argsort(axes).tolist()}
    edit_json(model_directory / "plans.json", lambda plans: plans.update(transposition))
    scan = make_phantom(5, shape)[0]
    scan.SetSpacing(spacing)
    scan = sitk.DICOMOrient(scan, "PIL")
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(scan, "scan.nii.gz")
    assert run_export(model_directory, "model.onnx") == 0
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text(), re.DOTALL)[-1], {})
    actual = sitk.GetArrayFromImage(
        sitk.Resample(sitk.ReadImage("mask.nii.gz"), scan, interpolator=sitk.sitkNearestNeighbor)
    )
    predictor = ScanPredictor(model_directory, device="cpu", use_mirroring=False)
    expected = sitk.GetArrayFromImage(predictor.predict_case([scan], [Path("scan.nii.gz")]).labels)
    assert compute_dice(actual > 0, expected > 0) > min_dice


@pytest.mark.full
def test_int8_reports_the_dice_that_evaluate_gives(dataset, tmp_path, capsys):
    source, output = STORED_DIRECTORY / "format_2" / TRAINERS[1], tmp_path / "model.onnx"
    assert run_export(source, output, "--int8", *get_case_options(dataset)) == 0
    printed, model = capsys.readouterr().out, onnx.load(output)
    assert_standard_operators(model)
    assert "MatMulInteger" in {node.op_type for node in list_nodes(model.graph)}
    assert read_metadata(model)["precision"] == "int8"
    assert float(re.search(r"ONNX float32 +\S+ +(\S+) +\d+ +[\d.]+x", printed)[1]) < 1e-3
    assert "Mean Dice of 2 case(s)" in printed and "not held out" not in printed

    predictor, masks = ScanPredictor(source, device="cpu", use_mirroring=False), tmp_path / "masks"
    masks.mkdir()
    for path in (dataset / "imagesTs").iterdir():
        labels = predictor.predict_case([sitk.ReadImage(path)], [path]).labels
        sitk.WriteImage(labels, masks / path.name.replace("_0000.", "."))
    summary, rows = evaluate(dataset / "labelsTs", masks, workers=1), read_dice_rows(printed)
    assert list(rows) == ["organ", "lesion"]
    for label, (expected, actual, change) in rows.items():
        assert expected == pytest.approx(summary.labels[label].means["dice"].mean, abs=1e-4)
        assert change == pytest.approx(actual - expected, abs=2e-4) and abs(change) < 0.02


def test_a_harmful_quantization_and_biased_cases_get_notes(
    cached_conversion, dataset, model_directory, tmp_path, monkeypatch, capsys
):
    def negate_logits(model):
        model.graph.node.append(onnx.helper.make_node("Neg", ["logits"], ["negated"]))
        model.graph.output[0].name = "negated"
        return model

    monkeypatch.setattr(exporter, "quantize_model", negate_logits)
    edit_json(model_directory / "plans.json", lambda plans: plans.update(mamba_prompt={"prompt_is_oracle": True}))
    case = read_fold_record(MODEL / "fold_0").training_cases[0]
    options = ["--int8", *get_case_options(dataset, "Tr"), "--cases", case]
    assert run_export(model_directory, tmp_path / "model.onnx", *options) == 0
    printed = capsys.readouterr().out
    assert read_dice_rows(printed)["organ"][2] < -0.5 and "loses more than 0.01 Dice for organ" in printed
    assert "Mean Dice of 1 case(s)" in printed and f"trained on {case}" in printed and "Oracle prompts" in printed


def test_a_graph_with_other_logits_is_not_written(cached_conversion, assert_rejected):
    assert_rejected("logits differ from PyTorch's", STORED_DIRECTORY / "format_1" / TRAINERS[0])


def test_an_existing_file_is_replaced_only_on_request(cached_conversion, tmp_path, capsys):
    output = tmp_path / "model.onnx"
    output.write_text("earlier")
    assert run_export(MODEL, output) == 1 and "pass --overwrite" in capsys.readouterr().err
    assert run_export(STORED_DIRECTORY / "format_1" / TRAINERS[0], output, "--overwrite") == 1
    assert output.read_text() == "earlier"
    assert run_export(MODEL, output, "--overwrite") == 0 and read_metadata(onnx.load(output))


def test_invalid_arguments_are_rejected(assert_rejected, dataset, model_directory):
    assert_rejected("extension .onnx", MODEL, name="plans.json")
    assert_rejected("no such file", dataset / "absent")
    assert_rejected("needs both --images and --references", MODEL, "--images", dataset / "imagesTs")
    assert_rejected("has no scan for absent", MODEL, *get_case_options(dataset), "--cases", "absent")
    assert_rejected("has no reference", MODEL, "--images", dataset / "imagesTs", "--references", dataset / "labelsTr")
    shutil.copytree(model_directory / "fold_0", model_directory / "fold_1")
    assert_rejected("has the folds [0, 1]", model_directory)
    assert_rejected("[3] were requested", model_directory, "-f", 3)


def test_a_reference_with_an_unknown_label_is_rejected(assert_rejected, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / dataset.name)
    rewrite_image(min((copy / "labelsTs").iterdir()), lambda labels: labels * 7)
    assert_rejected("contains the value 7", MODEL, *get_case_options(copy))


def test_a_missing_extra_is_named(assert_rejected, monkeypatch):
    for module in ("nnunetv2_mamba.inference.export", exporter.__name__):
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert_rejected("needs onnxscript. Install the onnx extra", MODEL)


def test_telemetry_is_disabled(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    package = importlib.reload(sys.modules["nnunetv2_mamba.inference.export"])
    assert package.os.environ["ORT_DISABLE_TELEMETRY"] == "1"


@pytest.mark.full
@pytest.mark.parametrize("model", sorted(STORED_DIRECTORY.glob("format_*/*/")), ids=lambda path: str(path.parts[-2:]))
def test_every_stored_model_gives_the_same_logits(model, tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "true")
    assert run_export(model, tmp_path / "model.onnx") == 0
    monkeypatch.setenv("nnUNet_compile", "false")
    assert_same_logits(onnx.load(tmp_path / "model.onnx"), model)


@pytest.mark.full
@pytest.mark.parametrize(
    ("number", "configuration", "expected"),
    [
        (1, "2d", {"patch_size": [32, 32], "spacing": [2, 2], "mirror_axes": [0, 1]}),
        (2, "3d_fullres", {"activation": "sigmoid", "labels": {"background": 0, "organ": [1, 2], "lesion": 2}}),
        (3, "3d_fullres", {"prompt_channel": 1, "prompt_is_oracle": True}),
    ],
)
def test_slices_regions_and_prompts(workspace, tmp_path, capsys, number, configuration, expected):
    trainer = workspace.create_trainer(TRAINERS[0], configuration=configuration, number=number)
    trainer.run_training()
    options = get_case_options(workspace.get_raw_directory(number))
    assert run_export(trainer.output_folder_base, tmp_path / "model.onnx", *options) == 0
    metadata = read_metadata(onnx.load(tmp_path / "model.onnx"))
    assert {key: metadata[key] for key in expected} == expected
    assert abs(read_dice_rows(capsys.readouterr().out.split("Mean Dice")[1])["organ"][2]) < 1e-3


@pytest.mark.full
def test_nnunets_own_network_is_rejected(workspace, assert_rejected):
    trainer = workspace.create_trainer("nnUNetTrainer")
    trainer.on_train_start()
    trainer.on_train_end()
    assert_rejected("PlainConvUNet", trainer.output_folder_base)
