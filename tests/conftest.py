import os
from pathlib import Path

import numpy as np
import pytest
import torch

os.environ.update(nnUNet_n_proc_DA="0", nnUNet_def_n_proc="1", nnUNet_compile="false")
torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are float32's
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported; runs its kernels on CPU tensors


@pytest.fixture(autouse=True)
def seed_random_generators():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(scope="session")
def real_data():
    """The directory of public scans in nnU-Net's raw layout. They cannot be shipped, so tests skip without it."""
    directory = Path(os.environ.get("MAMBA_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("no real scans: set MAMBA_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def shared_workspace(tmp_path_factory):
    from tests.workspace import Workspace

    return Workspace(tmp_path_factory.mktemp("nnunet"))


@pytest.fixture
def workspace(shared_workspace, tmp_path, monkeypatch):
    """The datasets are shared between tests; results are not."""
    monkeypatch.setenv("nnUNet_raw", str(shared_workspace.root / "nnUNet_raw"))
    monkeypatch.setenv("nnUNet_preprocessed", str(shared_workspace.root / "nnUNet_preprocessed"))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "nnUNet_results"))
    return shared_workspace


@pytest.fixture
def isolated_workspace(workspace, tmp_path, monkeypatch):
    return workspace.isolate(tmp_path, monkeypatch)
