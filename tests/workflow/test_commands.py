"""All of nnU-Net's workflow, through its commands. test_walkthroughs.py has the short core."""

import json
import re

import numpy as np
import pytest
import SimpleITK as sitk

from nnunetv2_mamba.datasets.phantoms import make_phantom
from tests.workflow.commands import (
    CONVERGING_SCHEDULE,
    assert_segments_organ,
    install_stored_model,
    read_masks,
    run_prediction,
    run_training,
)
from tests.workspace import (
    FINAL_CHECKPOINT,
    STORED_DIRECTORY,
    TRAINERS,
    edit_json,
    read_saved_architecture,
    run_command,
)

pytestmark = pytest.mark.full
both_trainers = pytest.mark.parametrize("trainer", TRAINERS)
CASE = "phantom_005"
STOCK_TRAINER_SOURCE = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Stock(nnUNetTrainer):
    def initialize(self):
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 2, 1
        super().initialize()
"""


@both_trainers
def test_resume_validate_export_and_predict_elsewhere_offline(workspace, tmp_path, trainer):
    scans = workspace.get_raw_directory() / "imagesTs"
    workspace.write_plans(**CONVERGING_SCHEDULE)
    run_training(trainer, fold="all")
    workspace.write_plans(num_epochs=2, backbone="facebook/sam2.1-hiera-tiny")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty cache")}
    assert re.findall(r"Epoch (\d)", run_training(trainer, "--c", fold="all", **offline)) == ["1"]
    run_training(trainer, "--val", "--npz", fold="all", **offline)
    assert len(list(workspace.get_model_directory(trainer).glob("fold_all/validation/*.npz"))) == 5
    run_prediction(trainer, scans, tmp_path / "original", folds=["all"])
    assert_segments_organ(tmp_path / "original", workspace.get_raw_directory() / "labelsTs")

    archive, elsewhere = tmp_path / "model.zip", {"nnUNet_results": str(tmp_path / "elsewhere")} | offline
    model = ["-d", 1, "-c", "3d_fullres", "-tr", trainer, "-p", "tiny", "-f", "all"]
    run_command("nnUNetv2_export_model_to_zip", *model, "-o", archive)
    run_command("nnUNetv2_install_pretrained_model_from_zip", archive, **elsewhere)
    run_prediction(trainer, scans, tmp_path / "installed", folds=["all"], **elsewhere)
    np.testing.assert_equal(read_masks(tmp_path / "installed"), read_masks(tmp_path / "original"))


def test_five_folds_best_configuration_ensembling_with_stock_and_postprocessing(workspace, tmp_path):
    (tmp_path / "short_stock.py").write_text(STOCK_TRAINER_SOURCE)
    environment, trainers = {"nnUNet_extTrainer": str(tmp_path)}, [*TRAINERS, "Stock"]
    workspace.write_plans(num_epochs=1, iterations_per_epoch=15, learning_rate=0.01)
    for trainer in trainers:
        for fold in range(5):
            run_training(trainer, "--npz", fold=fold, **environment)
        scans = workspace.get_raw_directory() / "imagesTs"
        run_prediction(trainer, scans, tmp_path / trainer, "--save_probabilities", folds=range(5), **environment)
    models = ["-p", "tiny", "-c", "3d_fullres", "-tr", *trainers]
    run_command("nnUNetv2_find_best_configuration", 1, *models, "-np", 1, **environment)
    best = json.loads((workspace.get_model_directory("any").parent / "inference_information.json").read_text())
    assert len(best["all_results"]) == 6

    run_command(
        "nnUNetv2_ensemble", "-i", *(tmp_path / trainer for trainer in trainers), "-o", tmp_path / "ensemble", "-np", 1
    )
    average = sum(np.load(tmp_path / trainer / f"{CASE}.npz")["probabilities"] for trainer in trainers)
    ensemble = read_masks(tmp_path / "ensemble")[CASE]
    # The default reader's probabilities are in RAS, and the phantoms are stored in LPS.
    assert ensemble.any() and (ensemble == average.argmax(0)[:, ::-1, ::-1]).mean() > 0.999
    rules = ["-pp_pkl_file", best["best_model_or_ensemble"]["postprocessing_file"], "-np", 1]
    rules += ["-plans_json", workspace.get_model_directory(TRAINERS[0]) / "plans.json"]
    rules += ["-dataset_json", workspace.get_raw_directory() / "dataset.json"]
    run_command("nnUNetv2_apply_postprocessing", "-i", tmp_path / "ensemble", "-o", tmp_path / "final", *rules)
    final = read_masks(tmp_path / "final")[CASE]
    assert final.any() and np.all((final == ensemble) | (final == 0))
    run_command("nnUNetv2_mamba", "evaluate", workspace.get_model_directory(TRAINERS[0]), "-o", tmp_path / "scores")
    assert len(json.loads((tmp_path / "scores" / "summary.json").read_text())["folds"]) == 5


@both_trainers
def test_lowres_and_cascade(workspace, tmp_path, trainer):
    def add_stages(plans):
        stages = plans["configurations"]
        lowres = {"data_identifier": "lowres", "spacing": [4, 3, 3], "next_stage": "3d_cascade_fullres"}
        stages["3d_lowres"] = stages["3d_fullres"] | lowres
        stages["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}

    workspace.write_plans(**CONVERGING_SCHEDULE)
    edit_json(workspace.get_preprocessed_directory() / "tiny.json", add_stages)
    if not (workspace.get_preprocessed_directory() / "lowres").exists():
        run_command("nnUNetv2_preprocess", "-d", 1, "-plans_name", "tiny", "-c", "3d_lowres", "-np", 1)
    run_training(trainer, configuration="3d_lowres", fold="all")
    run_training(trainer, configuration="3d_cascade_fullres")
    scans, previous_stage = workspace.get_raw_directory() / "imagesTs", ["-prev_stage_predictions", tmp_path / "lowres"]
    run_prediction(trainer, scans, tmp_path / "lowres", configuration="3d_lowres", folds=["all"])
    run_prediction(trainer, scans, tmp_path / "fullres", *previous_stage, configuration="3d_cascade_fullres")
    assert_segments_organ(tmp_path / "fullres", workspace.get_raw_directory() / "labelsTs")
    model_directory = workspace.get_model_directory(trainer, "3d_cascade_fullres")
    arguments = read_saved_architecture(model_directory, "3d_cascade_fullres")["arch_kwargs"]
    assert len(arguments["channel_names"]) == 3
    if trainer == "PromptMambaTrainer":
        assert (arguments["prompt"], arguments["prompt_channels"]) == ("supplied", [1, 2])


@both_trainers
def test_2d_with_loader_workers_predicted_in_parts(workspace, tmp_path, trainer):
    workspace.write_plans(**CONVERGING_SCHEDULE | {"iterations_per_epoch": 150}, batch_size=4)
    run_training(trainer, configuration="2d", nnUNet_n_proc_DA="1")
    for part, expected_count in ((0, 3), (1, 5)):
        options = ["-num_parts", 2, "-part_id", part]
        run_prediction(
            trainer, workspace.get_raw_directory() / "imagesTr", tmp_path / "masks", *options, configuration="2d"
        )
        assert len(read_masks(tmp_path / "masks")) == expected_count
    assert_segments_organ(tmp_path / "masks", workspace.get_raw_directory() / "labelsTr")


@both_trainers
def test_resenc_plans_then_pretrained_weights_on_regions_with_ignore(workspace, tmp_path, trainer):
    for number in (1, 2):
        workspace.prepare_dataset(number)
        if not (workspace.get_preprocessed_directory(number) / "nnUNetResEncUNetMPlans.json").exists():
            run_command("nnUNetv2_plan_experiment", "-d", number, "-pl", "nnUNetPlannerResEncM")
        workspace.write_plans(number, source="nnUNetResEncUNetMPlans", **CONVERGING_SCHEDULE)
    run_training(trainer)
    run_training(
        trainer, "-pretrained_weights", workspace.get_model_directory(trainer) / "fold_0" / FINAL_CHECKPOINT, number=2
    )
    run_prediction(trainer, workspace.get_raw_directory(2) / "imagesTs", tmp_path / "masks", number=2)
    assert_segments_organ(tmp_path / "masks", workspace.get_raw_directory(2) / "labelsTs")


@pytest.mark.parametrize(("number", "expected"), [(1, False), (3, True)], ids=["dataset1", "dataset3"])
def test_the_report_marks_prompts_made_from_labels(workspace, tmp_path, number, expected):
    """The test's name is in `tmp_path`, which the report prints, so it must not contain the word searched for."""
    workspace.create_trainer(TRAINERS[0], number=number).run_training()
    run_prediction(TRAINERS[0], workspace.get_raw_directory(number) / "imagesTs", tmp_path / "masks", number=number)
    run_command(
        "nnUNetv2_mamba",
        "evaluate",
        workspace.get_raw_directory(number) / "labelsTs",
        tmp_path / "masks",
        "-o",
        tmp_path / "scores",
    )
    assert json.loads((tmp_path / "scores" / "summary.json").read_text())["prompt_is_oracle"] is expected
    assert ("oracle" in (tmp_path / "scores" / "report.html").read_text().lower()) is expected


def test_a_worker_process_rejects_a_truncated_scan(workspace, tmp_path):
    install_stored_model(STORED_DIRECTORY / "format_1" / TRAINERS[0])
    path = tmp_path / "scans" / "a_0000.nii.gz"
    path.parent.mkdir()
    sitk.WriteImage(make_phantom(0)[0], path)
    path.write_bytes(path.read_bytes()[:5000])
    output = run_prediction(TRAINERS[0], path.parent, tmp_path / "masks", expect_failure=True)
    assert f"InputError: {path}" in output and not list(tmp_path.glob("masks/*.nii.gz"))


@both_trainers
def test_the_demo(tmp_path, trainer):
    output = run_command("nnUNetv2_mamba", "demo", "-o", tmp_path / "demo", "-tr", trainer)
    assert "synthetic" in output and float(re.search(r"lesion: (\S+)", output)[1]) > 0.7
    assert (tmp_path / "demo" / "overlay.png").read_bytes().startswith(b"\x89PNG")
