import pytest

from nnunetv2_mamba.cli.main import main
from tests.datasets.files import make_mask, make_scan, save_nifti


@pytest.fixture(autouse=True)
def raw(tmp_path, monkeypatch):
    """nnUNet_raw, with nnU-Net's other two directories beside it."""
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "nnUNet_raw"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "téléchargé [1] (copy)"


@pytest.fixture
def pair(source):
    """The image and the mask of case `a`."""
    return save_nifti(source / "a.nii.gz", make_scan()), save_nifti(source / "a_seg.nii.gz", make_mask(1))


@pytest.fixture
def run(capsys):
    """Run a command that must succeed, and return its standard output."""

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out

    return run_command


@pytest.fixture
def run_expecting_failure(capsys, tmp_path):
    """Run a command that must fail and leave nothing behind, and return its message."""

    def run_expecting_failure(*arguments):
        before = set(tmp_path.rglob("*"))
        assert main([str(argument) for argument in arguments]) == 1
        assert set(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    return run_expecting_failure
