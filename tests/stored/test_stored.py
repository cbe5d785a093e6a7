"""Models that a release stored must keep their predictions. Add a directory per format, and never regenerate one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunetv2_mamba.networks.base import FORMAT_VERSION
from nnunetv2_mamba.training.nnunet_version import IS_NNUNET_2_8
from nnunetv2_mamba.utils.errors import InputError
from tests.workflow.commands import install_stored_model
from tests.workspace import STORED_DIRECTORY, TRAINERS, edit_json, load_predictor

MODELS = sorted(STORED_DIRECTORY.glob("format_*/*/"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_both_networks_are_stored(version):
    models = [model for model in MODELS if model.parent.name == f"format_{version}"]
    assert {model.name for model in models} == set(TRAINERS)
    for model in models:
        configuration = json.loads((model / "plans.json").read_text())["configurations"]["3d_fullres"]
        key = "architecture" if version == 1 else "mamba_architecture"
        assert configuration[key]["arch_kwargs"]["format_version"] == version


@pytest.mark.plain_install
@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.parent.name}-{model.name}")
def test_a_stored_model_predicts_its_stored_logits(model):
    if IS_NNUNET_2_8 and any(model.glob("fold_0/*.safetensors")):
        pytest.skip("nnU-Net 2.8 cannot read safetensors checkpoints")
    stored = np.load(model / "expected.npz")
    logits = load_predictor(model).predict_logits_from_preprocessed_data(torch.from_numpy(stored["image"]))
    np.testing.assert_allclose(logits, stored["logits"], rtol=5e-3, atol=5e-3)  # nnU-Net sums them in float16


def test_format_1_weights_start_a_training_with_the_setting_of_the_upgrade_step(workspace):
    model = STORED_DIRECTORY / "format_1" / "PromptMambaTrainer"
    trainer = workspace.create_trainer(model.name, mamba_norm=False)
    maybe_load_checkpoint(trainer, False, False, str(model / "fold_0" / "checkpoint_final.pth"))
    stored_network, image = load_predictor(model).network, torch.randn(1, 1, 8, 32, 32)
    trainer.network.decoder.seg_layers.load_state_dict(stored_network.decoder.seg_layers.state_dict())
    torch.testing.assert_close(trainer.network.eval().segment(image)[0], stored_network.eval().segment(image)[0])


@pytest.mark.parametrize("name", TRAINERS)
def test_a_format_1_run_resumes_and_takes_another_fold(isolated_workspace, name):
    workspace, model = isolated_workspace, install_stored_model(STORED_DIRECTORY / "interrupted_format_1" / name)
    saved_text = (model / "plans.json").read_text()
    saved = json.loads(saved_text)

    def restore_format_1_plans(plans):
        unet = plans["configurations"]["3d_fullres"]["architecture"]
        plans.update(saved)
        plans["configurations"]["3d_fullres"]["architecture"] = unet

    edit_json(workspace.get_preprocessed_directory() / "nnUNetPlans.json", restore_format_1_plans)
    trainer = workspace.create_trainer(name, resume=True, num_epochs=2)
    assert trainer.current_epoch == 1 and trainer.optimizer.state_dict()["state"]
    trainer.run_training()
    assert trainer.current_epoch == 2 and np.isfinite(trainer.logger.get_checkpoint()["train_losses"]).all()
    assert load_predictor(model).network.state_dict().keys() == trainer.network.state_dict().keys()
    new_fold = workspace.create_trainer(name, fold=1)
    new_fold.on_train_start()
    assert (model / "plans.json").read_text() == saved_text
    new_fold.network.load_state_dict(trainer.network.state_dict())
    image = next(new_fold.dataloader_val)["data"]
    assert torch.equal(new_fold.network.eval().segment(image)[0], trainer.network.eval().segment(image)[0])
    key, value = ("mamba_norm", True) if name == "PromptMambaTrainer" else ("slice_stride", 2)  # added after format 1
    with pytest.raises(InputError, match=key):
        workspace.create_trainer(name, fold=2, **{key: value}).on_train_start()

    # Such a fold has no record of its cases, so those of its last validation are compared instead.
    (validation_case,), summary_path = trainer.do_split()[1], model / "fold_0" / "validation" / "summary.json"
    summary_path.parent.mkdir()
    scores = [{"prediction_file": str(Path("validation", f"{validation_case}.nii.gz"))}]
    summary_path.write_text(json.dumps({"metric_per_case": scores}))
    maybe_load_checkpoint(workspace.create_trainer(name), False, True)
    edit_json(workspace.get_preprocessed_directory() / "splits_final.json", list.reverse)
    with pytest.raises(InputError, match=f"validation_cases: removed {validation_case}"):
        maybe_load_checkpoint(workspace.create_trainer(name), False, True)
