import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from nnunetv2.run.run_training import get_trainer_from_args
from torch import device

from nnunetv2_mamba.training.splits import find_related_cases, prepare_splits_file
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import TRAINERS

TRAINER = TRAINERS[0]
CASES = [f"phantom_{index:03d}" for index in range(5)]


@pytest.fixture
def splits_path(isolated_workspace):
    path = isolated_workspace.get_preprocessed_directory() / "splits_final.json"
    path.unlink(missing_ok=True)
    return path


@pytest.fixture
def cases_directory(splits_path):
    return splits_path.parent / "nnUNetPlans_3d_fullres"


def transfer_case(directory, source, destination, transfer=shutil.copy):
    for path in list(directory.glob(f"{source}[._]*")):
        transfer(path, directory / path.name.replace(source, destination))


def test_unrelated_cases_get_nnunets_split(isolated_workspace, splits_path):
    isolated_workspace.create_trainer(TRAINER).do_split()
    actual = json.loads(splits_path.read_text())
    splits_path.unlink()
    get_trainer_from_args("1", "3d_fullres", 0, device=device("cpu")).do_split()
    assert actual == json.loads(splits_path.read_text())


def test_concurrent_folds_create_the_splits_file_once(splits_path, cases_directory):
    def prepare_and_get_inode(fold):
        prepare_splits_file(cases_directory, 0, fold)
        return splits_path.stat().st_ino

    with ThreadPoolExecutor(len(CASES)) as executor:
        inodes = set(executor.map(prepare_and_get_inode, range(len(CASES))))
    assert inodes == {splits_path.stat().st_ino}


@pytest.mark.parametrize("fold", [5, -1])
def test_a_fold_outside_the_splits_file_is_rejected(workspace, fold):
    with pytest.raises(InputError, match=f"fold={fold} is not in .* folds 0 to 4"):
        workspace.create_trainer(TRAINER, fold=fold).on_train_start()
    assert not (workspace.get_model_directory(TRAINER) / "plans.json").exists()


def test_a_new_split_keeps_identical_scans_together(isolated_workspace, splits_path, cases_directory):
    transfer_case(cases_directory, CASES[0], "another_name")
    isolated_workspace.create_trainer(TRAINER).do_split()
    splits = json.loads(splits_path.read_text())
    assert sorted(split["val"] for split in splits) == [["another_name", CASES[0]], *([case] for case in CASES[1:])]
    assert all(sorted(split["train"] + split["val"]) == ["another_name", *CASES] for split in splits)


def test_sessions_of_one_bids_subject_are_related(isolated_workspace, cases_directory):
    names = ["sub-1_ses-a", "sub-1_ses-b", "sub-10_ses-a", "other_sub-1_ses-a", "other_sub-1_ses-b"]
    for case, name in zip(CASES, names, strict=True):
        transfer_case(cases_directory, case, name, shutil.move)
    assert find_related_cases(cases_directory, 0) == [names[3:], names[2:3], names[:2]]
    with pytest.raises(InputError, match="defines the folds 0 to 2"):
        isolated_workspace.create_trainer(TRAINER, fold=3).do_split()


@pytest.mark.parametrize("validation_case", ["duplicate", CASES[0]])
def test_an_existing_split_with_one_scan_on_both_sides_is_rejected(
    isolated_workspace, splits_path, cases_directory, validation_case
):
    transfer_case(cases_directory, CASES[0], "duplicate")
    splits_path.write_text(json.dumps([{"train": CASES, "val": [validation_case]}]))
    with pytest.raises(InputError, match=rf"{CASES[0]} \(training\) and {validation_case} \(validation\)"):
        isolated_workspace.create_trainer(TRAINER).on_train_start()
