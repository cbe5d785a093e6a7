"""The training loop and both data pipelines, inside our trainers."""

import functools
import io
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from nnunetv2_mamba.data.loader import PatchLoader
from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import PromptMambaLoss
from nnunetv2_mamba.networks import PromptMambaAF
from nnunetv2_mamba.training.host_transforms import ElasticTransform
from nnunetv2_mamba.training.prompt_mamba_trainer import PromptMambaTrainer
from tests.workspace import TRAINERS, compute_dice, load_predictor, read_voxels


def get_weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.network.parameters())


def get_loaders(workspace, pipeline, name="PromptMambaTrainer", **options):
    trainer = workspace.create_trainer(name, data_pipeline=pipeline, **options)
    trainer.initialize()
    return trainer.get_dataloaders()


@pytest.mark.parametrize(
    ("number", "configuration"), [(1, "2d"), (1, "3d_fullres"), (2, "3d_fullres"), (3, "3d_fullres")], ids=str
)
def test_validation_batches_equal_nnunets(workspace, number, configuration):
    options = {"number": number, "configuration": configuration}
    options["entry"] = {"patch_size": [12, 24, 16][configuration == "2d" :]}
    batches = []
    for pipeline in ("device", "nnunet"):
        loader = get_loaders(workspace, pipeline, **options)[1]
        np.random.seed(3)
        batches.append([(batch["data"], batch["target"]) for batch in (next(loader) for _ in range(5))])
    torch.testing.assert_close(*batches, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "number", "configuration"),
    [
        ("PromptMambaTrainer", 1, "2d"),
        ("CenterMambaSAMTrainer", 2, "3d_fullres"),
        ("PromptMambaTrainer_paper", 3, "3d_fullres"),
    ],
)
def test_training_batches_have_the_distribution_of_nnunets_loader(workspace, name, number, configuration):
    statistics = []
    for pipeline in ("device", "nnunet"):
        loader = get_loaders(workspace, pipeline, name, number=number, configuration=configuration)[0]
        batches = [next(loader) for _ in range(400 // len(next(loader)["data"]))]
        image, target = (torch.cat([batch[key] for batch in batches]).float() for key in ("data", "target"))
        columns = [image.flatten(2).mean(2), image.flatten(2).std(2), target.flatten(2).mean(2)]
        columns += [target[..., :16].flatten(2).mean(2)]
        statistics.append(np.round(torch.cat(columns, 1).T.numpy(), 3))
    assert min(stats.ks_2samp(*pair).pvalue for pair in zip(*statistics, strict=True)) > 1e-3


def test_the_cascade_gets_the_previous_stage_as_one_hot_channels(workspace, tmp_path):
    trainer = workspace.create_trainer("PromptMambaTrainer")
    trainer.initialize()
    for dataset in trainer.get_tr_and_val_datasets():
        for case in dataset.identifiers:  # a perfect previous stage
            dataset.save_seg(dataset.load_case(case)[1][0].clip(0), str(tmp_path / case))
    trainer.is_cascaded, trainer.folder_with_segs_from_previous_stage = True, str(tmp_path)

    def is_unchanged(batch):
        return torch.equal(batch["data"][:, 1:], torch.cat([batch["target"] == 1, batch["target"] == 2], 1).float())

    training_loader, validation_loader = trainer.get_dataloaders()
    assert all(is_unchanged(next(validation_loader)) for _ in range(5))
    assert 5 < sum(is_unchanged(next(training_loader)) for _ in range(40)) < 30


def test_a_subclass_gets_its_own_transforms(workspace, monkeypatch):
    def get_training_transforms(*arguments, **options):
        transforms = nnUNetTrainer.get_training_transforms(*arguments, **options)
        transforms.transforms.append(lambda **sample: sample | {"image": sample["image"] * 0 + 7})
        return transforms

    monkeypatch.setattr(PromptMambaTrainer, "get_training_transforms", staticmethod(get_training_transforms))
    trainer = workspace.create_trainer("PromptMambaTrainer")
    trainer.on_train_start()
    batch = next(trainer.dataloader_train)
    assert (batch["data"] == 7).all() and trainer.train_step(batch)["loss"].isfinite()


def test_a_subclass_gets_its_own_optimizer(workspace, monkeypatch):
    monkeypatch.setattr(PromptMambaTrainer, "configure_optimizers", nnUNetTrainer.configure_optimizers)
    trainer = workspace.create_trainer("PromptMambaTrainer")
    trainer.run_training()
    assert isinstance(trainer.dataloader_train, PatchLoader)
    assert all(state["momentum_buffer"].isfinite().all() for state in trainer.optimizer.state.values())
    assert trainer.optimizer.state[trainer.network.stem.full[0].weight]["momentum_buffer"].any()


def test_nnunets_loader_can_be_sent_to_workers_that_are_not_forked(workspace):
    loader = get_loaders(workspace, "nnunet", "PromptMambaTrainer_paper", number=3)[0]
    assert next(pickle.loads(pickle.dumps(loader.data_loader)))["data"].shape[:2] == (8, 2)


def test_the_papers_augmentation_is_rotation_elastic_and_noise(workspace):
    trainer = workspace.create_trainer("PromptMambaTrainer_paper")
    angles, in_plane, _, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    steps = trainer.get_training_transforms((8, 32, 32), angles, None, mirror_axes, in_plane).transforms
    names = [type(getattr(step, "transform", step)).__name__ for step in steps if "Convert" not in type(step).__name__]
    assert names == ["ElasticTransform", "GaussianNoiseTransform", "RemoveLabelTransform"]
    (spatial,) = [step.spatial for step in steps if isinstance(step, ElasticTransform)]
    assert np.degrees(spatial.rotation) == pytest.approx([-15, 15]) and spatial.p_scaling == 0
    assert trainer.inference_allowed_mirroring_axes is None and trainer.configuration_manager.batch_size == 8


@pytest.mark.parametrize("name", TRAINERS)
def test_a_seed_makes_a_run_repeat_exactly(workspace, tmp_path, monkeypatch, name):
    weights = []
    for index, (seed, cache_gb) in enumerate([(1, 1), (1, 0), (2, 1)]):
        monkeypatch.setenv("nnUNet_results", str(tmp_path / str(index)))
        trainer = workspace.create_trainer(name, seed=seed, case_cache_gb=cache_gb)
        trainer.run_training()
        weights.append(get_weights(trainer))
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("name", TRAINERS)
def test_a_non_finite_step_is_skipped_and_many_stop_the_run(workspace, name):
    trainer = workspace.create_trainer(name)
    trainer.on_train_start()
    finite_batch, initial_weights = next(trainer.dataloader_train), get_weights(trainer)
    nan_batch = finite_batch | {"data": finite_batch["data"] * torch.nan, "keys": ["damaged_case"]}
    trainer.train_step(nan_batch)
    assert torch.equal(get_weights(trainer), initial_weights)
    trainer.train_step(finite_batch)
    assert not torch.equal(get_weights(trainer), initial_weights)
    with pytest.raises(FloatingPointError, match="persistently non-finite"):
        for _ in range(30):
            trainer.train_step(nan_batch)
    assert get_weights(trainer).isfinite().all()
    assert re.search(r"Skipped 17 step.* on damaged_case $", Path(trainer.log_file).read_text(), re.MULTILINE)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_failed_compilation_falls_back_with_a_reason(workspace, monkeypatch, caplog, is_faulty):
    graphs = []

    def compile_graph(graph, _):
        graphs.append(graph)
        if is_faulty:
            raise RuntimeError("no such kernel")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=compile_graph))
    monkeypatch.setattr(nnUNetTrainer, "_do_i_compile", lambda _: True)
    trainer = workspace.create_trainer("PromptMambaTrainer_baseline")
    trainer.run_training()
    assert np.isfinite(trainer.logger.get_checkpoint()["train_losses"]).all()
    assert (trainer.network is trainer.unwrapped_network) == ("no such kernel" in caplog.text) == is_faulty
    assert len(graphs) == (1 if is_faulty else 2)  # the network and the loss compile once


def test_frozen_weights_in_half_precision_reach_the_predictor(workspace):
    trainer = workspace.create_trainer("CenterMambaSAMTrainer")
    trainer.initialize()
    trainer.training_step.dtype = torch.bfloat16  # as on a GPU
    trainer.on_train_start()
    assert trainer.train_step(next(trainer.dataloader_train))["loss"].isfinite()
    trainer.on_train_end()
    name = "encoder.backbone.model.blocks.0.attn.qkv.weight"
    loaded = load_predictor(trainer.output_folder_base).network.get_parameter(name)
    assert trainer.network.get_parameter(name).dtype == torch.bfloat16
    assert loaded.dtype == torch.float32 and torch.equal(loaded, trainer.network.get_parameter(name).float())


def test_the_log_estimates_the_time_left(workspace):
    trainer = workspace.create_trainer("PromptMambaTrainer", num_epochs=100)
    trainer.initialize()
    for epoch, start in enumerate([0, 500, 560, 620, 9000]):  # compilation, two epochs, and an interruption
        trainer.current_epoch = epoch
        trainer.logger.log("epoch_start_timestamps", start, epoch)
        trainer.on_train_epoch_start()
    assert re.findall(r"time left: (\S+)", Path(trainer.log_file).read_text()) == ["1:38:00", "1:37:00", "1:36:00"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_bar_is_for_terminals_only(workspace, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    trainer = workspace.create_trainer("PromptMambaTrainer", num_epochs=1)
    trainer.run_training()
    assert ("step/s" in stream.getvalue()) == is_terminal
    assert "step/s" not in Path(trainer.log_file).read_text()


def test_the_network_overfits_one_real_patch(real_data):
    directory, box = real_data / "Dataset501_LiverLiTS", np.s_[28:44, 60:156:2, 20:116:2]
    image = torch.from_numpy((read_voxels(directory / "imagesTr" / "liver_033_0000.nii.gz")[box] - 90) / 40).float()[
        None, None
    ]
    labels = torch.from_numpy(read_voxels(directory / "labelsTr" / "liver_033.nii.gz")[box]).short()[None]
    targets = LossTargets(LabelScheme(3), (3.2, 3.1, 3.1))(labels[None])
    network = PromptMambaAF(1, 3, widths=(32, 32, 64, 64), depths=(1, 1, 1, 1), deep_supervision=True)
    loss = PromptMambaLoss(LabelScheme(3), (4, 4, 4), True, [1, 2])
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        loss(network(image), targets).backward()
        optimizer.step()
    predicted = network(image)[0].argmax(1)
    assert min(compute_dice(predicted == label, labels == label) for label in (1, 2)) > 0.9
