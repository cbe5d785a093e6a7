"""Checkpoints survive crashes, and no later run can change what a fold was trained or validated on."""

import json
import multiprocessing
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunetv2_mamba.io.model_directory import FoldRecord, read_fold_record
from nnunetv2_mamba.training import base_trainer, folds
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import FINAL_CHECKPOINT, TRAINERS, edit_json, read_saved_architecture

TRAINER = TRAINERS[0]


def read_model_files(directory):
    suffixes = (".pth", ".safetensors", ".json")
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.suffix in suffixes}


def train_until_killed_in_third_epochs_save(trainer):
    """Exceeding the file size limit kills the process in the middle of a write."""
    torch.set_num_threads(1)  # OpenMP does not survive fork
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    on_epoch_end = trainer.on_epoch_end

    def limit_file_size():
        if trainer.current_epoch == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        on_epoch_end()

    trainer.on_epoch_end = limit_file_size
    trainer.run_training()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.plain_install
def test_a_kill_while_saving_loses_only_that_epoch(workspace, monkeypatch):
    monkeypatch.setattr(base_trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    trainer = workspace.create_trainer(TRAINER, num_epochs=4)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=train_until_killed_in_third_epochs_save, args=[trainer])
    process.start()
    process.join(300)
    assert process.exitcode == -signal.SIGXFSZ
    resumed = workspace.create_trainer(TRAINER, resume=True, num_epochs=4)
    assert resumed.current_epoch == 2
    # progress.png shows as many epochs as the shortest of these lists has entries.
    assert {len(values) for values in resumed.logger.get_checkpoint().values()} == {2}
    resumed.run_training()
    names = sorted(path.name.partition(".")[0] for path in Path(resumed.output_folder).glob("checkpoint*"))
    assert names == ["checkpoint_best", "checkpoint_final"]


@pytest.mark.plain_install
def test_a_full_disk_keeps_the_previous_checkpoint(workspace):
    trainer = workspace.create_trainer(TRAINER)
    trainer.run_training()
    before, limits = read_model_files(trainer.output_folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="If the disk is full"):
            trainer.save_checkpoint(f"{trainer.output_folder}/{FINAL_CHECKPOINT}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_model_files(trainer.output_folder) == before
    assert len(list(Path(trainer.output_folder).glob("checkpoint*"))) == 2


@pytest.mark.plain_install
def test_restarting_without_c_is_rejected(workspace):
    workspace.create_trainer(TRAINER).run_training()
    before = read_model_files(workspace.get_model_directory(TRAINER))
    with pytest.raises(InputError, match=r"Pass --c to resume.* move or delete"):
        workspace.create_trainer(TRAINER).run_training()
    assert read_model_files(workspace.get_model_directory(TRAINER)) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boundary_filter": False}, "boundary_filter: saved=True, requested=False"),
        ({"entry": {"patch_size": [8, 24, 24]}}, r"patch_size: saved=.*, requested=\[8, 24, 24\]"),
        ({"entry": {"normalization_schemes": ["ZScoreNormalization"]}}, "normalization_schemes"),
    ],
)
def test_a_fold_with_another_network_is_rejected(workspace, change, message):
    workspace.create_trainer(TRAINER).on_train_start()  # no checkpoint yet
    before = read_model_files(workspace.get_model_directory(TRAINER))
    with pytest.raises(InputError, match=message):
        workspace.create_trainer(TRAINER, fold=1, **change).on_train_start()
    assert read_model_files(workspace.get_model_directory(TRAINER)) == before
    workspace.create_trainer(TRAINER, fold=1, num_epochs=9, batch_size=3).on_train_start()
    assert before.items() < read_model_files(workspace.get_model_directory(TRAINER)).items()


def test_the_only_fold_may_restart_with_other_settings_before_its_first_checkpoint(workspace):
    workspace.create_trainer(TRAINER).on_train_start()
    workspace.create_trainer(TRAINER, boundary_filter=False).on_train_start()
    assert read_saved_architecture(workspace.get_model_directory(TRAINER))["arch_kwargs"]["boundary_filter"] is False


def test_only_one_of_five_conflicting_concurrent_folds_starts(workspace, tmp_path):
    workspace.prepare_dataset(1)

    def register_fold(fold):
        plans, dataset_json = (
            json.loads((workspace.get_preprocessed_directory() / name).read_text())
            for name in ("nnUNetPlans.json", "dataset.json")
        )
        plans["configurations"]["2d"]["patch_size"] = [fold, fold]
        values = folds.select_model_values(plans, "2d", dataset_json)
        record = FoldRecord(training_cases=["a"], validation_cases=["b"], plans=values)
        (tmp_path / f"fold_{fold}").mkdir()
        shared_files = {"dataset.json": dataset_json, "plans.json": plans}
        folds.register_new_fold(tmp_path / f"fold_{fold}", "2d", record, shared_files)

    with ThreadPoolExecutor(5) as pool:
        errors = [future.exception() for future in [pool.submit(register_fold, fold) for fold in range(5)]]
    assert sum(isinstance(error, InputError) for error in errors) == 4
    saved = json.loads((tmp_path / "plans.json").read_text())
    assert saved["configurations"]["2d"]["patch_size"] == [errors.index(None)] * 2


@pytest.mark.parametrize("flag", ["--c", "--val"])
def test_changed_plans_or_splits_are_rejected_on_entry(isolated_workspace, flag):
    workspace = isolated_workspace

    def enter_fold(**changes):
        maybe_load_checkpoint(workspace.create_trainer(TRAINER, **changes), flag == "--c", flag == "--val")

    workspace.create_trainer(TRAINER, num_epochs=1).run_training()
    splits_path = workspace.get_preprocessed_directory() / "splits_final.json"
    first, second = json.loads(splits_path.read_text())[:2]
    record = read_fold_record(workspace.get_model_directory(TRAINER) / "fold_0")
    assert (record.training_cases, record.validation_cases) == (first["train"], first["val"])
    enter_fold()

    before = read_model_files(workspace.get_model_directory(TRAINER))
    with pytest.raises(InputError, match=r"spacing: saved=\[4.0, 2.0, 2.0\], requested=\[4, 3, 3\]"):
        enter_fold(entry={"spacing": [4, 3, 3]})
    splits_path.write_text(json.dumps([second]))
    with pytest.raises(InputError, match=f"validation_cases: added {second['val'][0]}"):
        enter_fold()
    assert read_model_files(workspace.get_model_directory(TRAINER)) == before


def test_editing_the_splits_during_training_does_not_change_the_validation_cases(isolated_workspace):
    trainer = isolated_workspace.create_trainer(TRAINER)
    trainer.on_train_start()
    expected = read_fold_record(Path(trainer.output_folder)).validation_cases
    edit_json(isolated_workspace.get_preprocessed_directory() / "splits_final.json", list.reverse)
    assert trainer.do_split()[1] == expected


def test_data_preprocessed_at_another_spacing_is_rejected(workspace):
    with pytest.raises(InputError, match=r"shape \[8, 32, 32\], but spacing=\[4, 4, 4\].* gives \[8, 16, 16\]"):
        workspace.create_trainer(TRAINER, entry={"spacing": [4, 4, 4]}).on_train_start()


def test_a_fold_that_another_process_holds_is_rejected_until_that_process_dies(workspace):
    trainer = workspace.create_trainer(TRAINER, num_epochs=1)
    trainer.run_training()
    program = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", program, Path(trainer.output_folder, ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for enter_fold in (
            trainer.run_training,
            trainer.perform_actual_validation,
            lambda: workspace.create_trainer(TRAINER, resume=True),
        ):
            with pytest.raises(InputError, match="Another process is training or validating"):
                enter_fold()
        holder.kill()
    assert workspace.create_trainer(TRAINER, resume=True).current_epoch == 1


def test_non_finite_weights_are_never_saved(workspace, tmp_path):
    trainer = workspace.create_trainer(TRAINER)
    trainer.initialize()
    torch.nn.init.constant_(trainer.network.stem.full[0].bias, torch.inf)
    with pytest.raises(FloatingPointError, match="weights are not finite"):
        trainer.save_checkpoint(str(tmp_path / FINAL_CHECKPOINT))
    assert not list(tmp_path.glob("checkpoint*"))


def test_without_a_gpu_the_error_names_the_flag(workspace, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="-device cpu"):
        base_trainer.MambaTrainer({}, "2d", 0, {})
