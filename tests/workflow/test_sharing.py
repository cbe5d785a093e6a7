"""nnU-Net 2.9's safetensors converter and model hub packager. Nothing is uploaded or downloaded."""

import json

import numpy as np
import pytest
import torch

from tests.workflow.commands import install_stored_model, read_masks
from tests.workspace import STORED_DIRECTORY, TRAINERS, load_predictor, requires_nnunet_2_9, run_command

pytestmark = requires_nnunet_2_9


def test_converted_format_1_models_predict_the_same_logits(workspace):
    models = [install_stored_model(STORED_DIRECTORY / "format_1" / trainer) for trainer in TRAINERS]
    run_command("nnUNetv2_convert_checkpoints_to_safetensors", "-i", *models)
    for model in models:
        assert [path.name for path in model.glob("fold_0/*")] == ["checkpoint_final.safetensors"]
        stored = np.load(model / "expected.npz")
        logits = load_predictor(model).predict_logits_from_preprocessed_data(torch.from_numpy(stored["image"]))
        np.testing.assert_allclose(logits, stored["logits"], rtol=5e-3, atol=5e-3)


@pytest.mark.full
def test_a_hub_package_passes_the_download_check_and_keeps_its_prompt(workspace, tmp_path):
    import yaml
    from nnunetv2.hub.client import check_network_classes

    for trainer in TRAINERS:
        schedule = {"num_epochs": 1, "iterations_per_epoch": 20, "learning_rate": 0.01}
        workspace.create_trainer(trainer, fold="all", number=3, **schedule).run_training()
    models, package = [workspace.get_model_directory(trainer, number=3) for trainer in TRAINERS], tmp_path / "package"
    dataset = {
        "description": "Phantoms",
        "short_name": "phantoms",
        "source": {"name": "Phantoms", "url": "https://example.org/phantoms"},
        "license": "CC0-1.0",
        "data_changes": "none",
        "imaging_modality": {"0": "CT", "1": "CT"},
        "labels": {"organ": "Organ", "lesion": "Lesion"},
    }
    hub = {
        "weights_license": "CC0-1.0",
        "external_trainer": {"url": "https://example.org/trainer", "commit": "0" * 40, "instructions": "pip install ."},
        "variant_notes": {model.name: "A tiny network" for model in models},
    }
    package.mkdir()
    for name, content in (("dataset.yaml", dataset), ("hub.yaml", hub)):
        (package / name).write_text(yaml.safe_dump(content | {"schema_version": 1, "dataset": "Dataset003_Tiny"}))
    run_command(
        "nnUNetv2_hub", "package", "-d", 3, "-o", package, "--fold-all-only", "--device", "cpu", HF_HUB_OFFLINE="1"
    )

    variants = json.loads((package / "model_info.json").read_text())["variants"]
    assert [variants[model.name]["network"] for model in models] == ["PromptMambaAF", "CenterMambaSAM"]
    scans = [sorted(map(str, (workspace.get_raw_directory(3) / "imagesTs").iterdir()))]
    for model in models:
        packaged = package / "Dataset003_Tiny" / model.name
        check_network_classes(json.loads((packaged / "plans.json").read_text()))
        for directory, name in ((model, "expected"), (packaged, "actual")):
            (tmp_path / name).mkdir(exist_ok=True)
            load_predictor(directory, fold="all").predict_from_files_sequential(scans, str(tmp_path / name))
        assert read_masks(tmp_path / "expected")["phantom_005"].any()
        np.testing.assert_equal(read_masks(tmp_path / "actual"), read_masks(tmp_path / "expected"))
        saved = json.loads((tmp_path / "actual" / "dataset.json").read_text())
        assert (saved["prompt_channel"], saved["prompt_is_oracle"]) == (1, True)
