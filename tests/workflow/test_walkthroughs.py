"""Runs the commands of the docs' walk-throughs on miniatures of their datasets, with tiny networks."""

import importlib.util
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import SimpleITK as sitk

from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.experiments.installation import find_nnunet_command
from tests.segmentation.scans import save_series
from tests.workflow.commands import CONVERGING_SCHEDULE
from tests.workspace import ROOT_VARIABLES, SHAPE, compute_dice, read_voxels, run_command

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
SINGLE_WORKER_OPTIONS = {
    "nnUNetv2_plan_and_preprocess": ["-npfp", "1", "-np", "1"],
    "nnUNetv2_preprocess": ["-np", "1"],
}


def write_image(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def write_liver_files():
    for case in range(5):
        image, labels = make_phantom(case, SHAPE)
        write_image(image, f"LiTS/volume-{case}.nii")
        write_image(labels, f"LiTS/segmentation-{case}.nii")
    for number, (seed, phase) in enumerate([(8, "Arterial"), (9, "Portal venous")], 1):
        voxels = sitk.GetArrayFromImage(make_phantom(seed, SHAPE)[0]).T
        save_series(Path("export", phase), number, voxels=voxels, PixelSpacing=[2, 2], SeriesDescription=phase)
    shutil.make_archive("pacs_export", "zip", "export")


def write_brain_files():
    for case in range(5):
        image, labels = make_phantom(case, SHAPE)
        write_image(image, f"study/patient{case}/flair.nii.gz")
        write_image(labels > 0, f"study/patient{case}/lesions.nii.gz")
    write_image(make_phantom(9, SHAPE)[0], "new_study/new/flair.nii.gz")


@pytest.mark.parametrize(
    ("page", "write_files"),
    [pytest.param("liver", write_liver_files, marks=pytest.mark.plain_install), ("brain", write_brain_files)],
)
def test_walkthrough(page, write_files, shared_workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ROOT_VARIABLES:
        (tmp_path / f"{name} é").mkdir()
        monkeypatch.setenv(name, str(tmp_path / f"{name} é"))
    monkeypatch.setenv("PATH", str(Path(find_nnunet_command("nnUNetv2_train")).parent), ":")
    write_files()
    script = "".join(re.findall(r"```bash\n(.*?)```", (DOCS_DIRECTORY / f"{page}.md").read_text(), re.DOTALL))
    for line in script.replace("\\\n", " ").splitlines():
        command, *arguments = shlex.split(os.path.expandvars(line))  # expanded before splitting, as a shell does
        if arguments[0] == "plan":
            settings = shared_workspace.settings | CONVERGING_SCHEDULE
            arguments += ["--set", *(f"{key}={json.dumps(value)}" for key, value in settings.items())]
        if command == "nnUNetv2_mamba":
            assert main(arguments) == 0, line
        else:
            run_command(command, *arguments, *SINGLE_WORKER_OPTIONS.get(command, []))
    expected = sitk.GetArrayFromImage(make_phantom(9, SHAPE)[1]) > 0
    (mask_path,) = Path("results").glob("*.nii.gz")
    assert compute_dice(read_voxels(mask_path) > 0, expected) > 0.7
    assert json.loads(Path("scores/summary.json").read_text())["labels"] and Path("scores/report.html").is_file()
    case_directory = Path(str(mask_path).removesuffix(".nii.gz"))
    assert (case_directory / "report.html").is_file() and Path("results/burden.csv").is_file()
    has_highdicom = importlib.util.find_spec("highdicom") is not None  # a plain install lacks the extra
    assert (case_directory / "lesions.dcm").is_file() == (page == "liver" and has_highdicom)
