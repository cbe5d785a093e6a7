import runpy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunetv2_mamba.utils.errors import InputError
from tests.tiny import find_parameters_without_gradient, randomize_adapter_weights
from tests.workspace import FINAL_CHECKPOINT, TRAINERS, compute_dice, load_predictor, read_saved_architecture

VARIANTS = [
    name
    for file in sorted((Path(__file__).parents[2] / "trainers").glob("*.py"))
    for name in runpy.run_path(file)
    if name.startswith(tuple(TRAINERS)) and "epoch" not in name and not name.endswith("_SV")
]


def run_first_step(trainer):
    trainer.on_train_start()
    randomize_adapter_weights(trainer.network)
    return float(trainer.train_step(next(trainer.dataloader_train))["loss"])


@pytest.mark.parametrize("name", VARIANTS)
def test_every_parameter_of_every_variant_gets_a_gradient(workspace, name):
    trainer = workspace.create_trainer(name, entry={"patch_size": [8, 64, 64]})  # several tokens at the last stage
    assert np.isfinite(run_first_step(trainer))
    assert find_parameters_without_gradient(trainer.network) == []


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize(("number", "configuration"), [(1, "2d"), (2, "3d_fullres"), (3, "3d_fullres")])
def test_2d_regions_with_ignore_and_prompts_train_and_validate(workspace, name, number, configuration):
    trainer = workspace.create_trainer(name, number=number, configuration=configuration)
    trainer.run_training()
    log = trainer.logger.get_checkpoint()
    assert len(log["val_losses"]) == 2 and np.isfinite(log["train_losses"] + log["val_losses"]).all()


def test_the_backbone_is_the_supplied_one_and_stays_frozen(workspace):
    trainer = workspace.create_trainer("CenterMambaSAMTrainer")
    trainer.run_training()
    saved = load_predictor(trainer.output_folder_base).list_of_parameters[0]
    published = safetensors.torch.load_file(workspace.backbone / "model.safetensors")
    frozen = dict(trainer.network.encoder.backbone.model.named_parameters())
    assert frozen
    for name, weight in frozen.items():
        assert torch.equal(saved[f"encoder.backbone.model.{name}"], published[f"vision_encoder.backbone.{name}"])
        assert weight.grad is None and weight not in trainer.optimizer.state
    assert saved["encoder.adapters.0.up.weight"].any()


def test_resuming_needs_no_backbone_and_keeps_the_saved_network(workspace):
    workspace.create_trainer("CenterMambaSAMTrainer").run_training()
    resumed = workspace.create_trainer(
        "CenterMambaSAMTrainer", resume=True, num_epochs=3, backbone="/missing", anchors=3
    )
    resumed.run_training()
    assert resumed.current_epoch == 3 and resumed.network.prior.anchors.shape[1] == 8
    with pytest.raises(InputError, match="/missing"):
        workspace.create_trainer("CenterMambaSAMTrainer", fold=1, backbone="/missing").run_training()


@pytest.mark.parametrize("name", TRAINERS)
def test_pretrained_weights_transfer_to_a_dataset_with_other_labels(workspace, name):
    source = workspace.create_trainer(name)
    source.run_training()
    target = workspace.create_trainer(name, number=2)
    maybe_load_checkpoint(target, False, False, str(Path(source.output_folder, FINAL_CHECKPOINT)))
    assert torch.equal(target.network.stem.full[0].weight, source.network.stem.full[0].weight)
    assert np.isfinite(run_first_step(target))


@pytest.mark.parametrize(
    ("name", "input_layer"), [("PromptMambaTrainer", "stem.full.0"), ("CenterMambaSAMTrainer", "to_colour")]
)
def test_pretrained_weights_adapt_to_another_channel_count(workspace, name, input_layer):
    source = workspace.create_trainer(name, num_epochs=1, prompt="none")
    source.run_training()
    target = workspace.create_trainer(name, number=3, prompt="none")
    del target.dataset_json["prompt_channel"]  # makes it a second image channel
    maybe_load_checkpoint(target, False, False, str(Path(source.output_folder, FINAL_CHECKPOINT)))
    assert f"Adapted the pretrained {input_layer}.weight from 1 to 2 input" in Path(target.log_file).read_text()

    target.network.decoder.seg_layers.load_state_dict(source.network.decoder.seg_layers.state_dict())
    image = torch.randn(1, 1, 8, 32, 32)
    actual, expected = target.network.eval()(image.repeat(1, 2, 1, 1, 1))[0], source.network.eval()(image)[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    target.run_training()
    assert load_predictor(target.output_folder_base).network.get_submodule(input_layer).weight.shape[1] == 2


def test_pretrained_weights_of_another_width_are_rejected(workspace):
    source = workspace.create_trainer("PromptMambaTrainer", num_epochs=1)
    source.run_training()
    target = workspace.create_trainer("PromptMambaTrainer", number=2, detail_widths=[8, 8])
    with pytest.raises(AssertionError, match=r"stem\.full\.0\.weight is not the same"):
        maybe_load_checkpoint(target, False, False, str(Path(source.output_folder, FINAL_CHECKPOINT)))


def test_a_users_subclass_may_set_nnunets_attributes(workspace, tmp_path, monkeypatch):
    (tmp_path / "my_trainers.py").write_text("""
from nnunetv2_mamba.training.prompt_mamba_trainer import PromptMambaTrainer

class CustomTrainer(PromptMambaTrainer):
    fixed_settings = {"warmup_fraction": 0, "prompt_labels": ["lesion"]}

    def __init__(self, plans, configuration, fold, dataset_json, device):
        super().__init__(plans, configuration, fold, dataset_json, device)
        self.num_epochs, self.initial_lr, self.enable_deep_supervision = 3, 0.004, False
""")
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path))
    trainer = workspace.create_trainer("CustomTrainer")
    trainer.run_training()
    assert trainer.logger.get_checkpoint()["lrs"] == pytest.approx([0.004, 0.003, 0.001], rel=1e-2)
    assert (trainer.loss.auxiliary_weight, trainer.loss.organ_heads) == (0, [2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"prompt": "supplied"}, "add-prompts"), ({"prompt_labels": ["liver"]}, "'organ', 'lesion'")],
)
def test_impossible_prompts_are_rejected(workspace, settings, message):
    with pytest.raises(InputError, match=message):
        workspace.create_trainer("PromptMambaTrainer", **settings).initialize()


def test_a_prompted_model_still_segments_with_an_empty_prompt(workspace):
    np.random.seed(0)
    schedule = {"num_epochs": 1, "iterations_per_epoch": 150, "learning_rate": 0.01}
    trainer = workspace.create_trainer("PromptMambaTrainer", number=3, **schedule)
    trainer.run_training()
    assert read_saved_architecture(trainer.output_folder_base)["arch_kwargs"]["image_channels"] == [0]
    image, labels, *_ = trainer.get_tr_and_val_datasets()[1].load_case(trainer.do_split()[1][0])
    image, organ = torch.from_numpy(image[:])[None], torch.from_numpy(labels[:] > 0)
    image[:, 1] = 0
    predicted = trainer.network(image)[0].argmax(1) > 0
    assert compute_dice(predicted, organ) > 0.85
