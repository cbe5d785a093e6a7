"""Installs the package in fresh environments that reuse this one's dependencies."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from nnunetv2_mamba.cli.main import COMMANDS, main
from nnunetv2_mamba.experiments.installation import find_nnunet_command

ROOT = Path(__file__).parents[2]
FIND_TRAINERS_PROGRAM = """
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find
for name in ("PromptMambaTrainer_paper", "CenterMambaSAMTrainer", "UserTrainer"):
    print("from", find(name).__module__)
"""


@pytest.mark.skipif(os.name == "nt", reason="uses POSIX paths")
@pytest.mark.parametrize(
    "method",
    [
        "wheel",
        "editable",
        pytest.param("checkout", marks=pytest.mark.full),
        pytest.param("git", marks=pytest.mark.full),
    ],
)
def test_install_find_and_uninstall(method, tmp_path):
    source, prefix, user_trainers = tmp_path / "source é", tmp_path / "my env", tmp_path / "user_trainers"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "mamba_demo"),
    )
    venv.create(prefix)
    site = next(prefix.glob("lib/python*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # its .pth files are not run
    base_environment = {
        key: value for key, value in os.environ.items() if key not in ("nnUNet_extTrainer", "PYTHONPATH")
    }

    def run_python(*arguments, **environment):
        command = [prefix / "bin" / "python", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=base_environment | environment, text=True)

    target = {"checkout": [source], "editable": ["-e", source], "git": [f"git+{source.as_uri()}"]}.get(method)
    if method == "git":
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"],
        ):
            subprocess.check_output(["git", *step], cwd=source)
    if method == "wheel":  # built from the source distribution
        subprocess.check_output([sys.executable, "-m", "build", "--no-isolation", source])
        target = list(source.glob("dist/*.whl"))
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *target)

    user_trainers.mkdir()
    (user_trainers / "own.py").write_text(
        "from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer as UserTrainer"
    )
    assert run_python("-c", FIND_TRAINERS_PROGRAM, nnUNet_extTrainer=str(user_trainers)).count("\nfrom ") == 3
    print_variable = (
        "import os, sys; assert 'nnunetv2_mamba' not in sys.modules; print(os.environ.get('nnUNet_extTrainer'))"
    )
    directories = run_python("-c", print_variable, nnUNet_extTrainer=str(user_trainers)).strip()
    assert directories == f"{user_trainers}:{source if method == 'editable' else site / 'nnunetv2_mamba'}/trainers"
    assert run_python("-c", print_variable, nnUNet_extTrainer=directories).strip() == directories
    entry_points = "from importlib.metadata import entry_points; print(*entry_points(group='nnunetv2.plugins').names)"
    assert run_python("-c", entry_points).strip() == "nnunetv2_mamba"
    assert "gpu-24gb" in run_python(prefix / "bin" / "nnUNetv2_mamba", "plan", "--help")

    run_python("-m", "pip", "uninstall", "-y", "nnunetv2-mamba")
    assert run_python("-c", print_variable).strip() == "None"
    assert not list(site.glob("*mamba*"))


def test_help_imports_no_large_library():
    program = f"""
import contextlib, sys
from nnunetv2_mamba.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print(sorted({{"torch", "numpy", "SimpleITK", "nnunetv2"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1] == "[]"


def test_doctor_names_a_fork_that_shadows_nnunet(tmp_path):
    (tmp_path / "nnunetv2").mkdir()
    (tmp_path / "nnunetv2" / "__init__.py").touch()
    command = [find_nnunet_command("nnUNetv2_mamba"), "doctor"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1 and f"{tmp_path / 'nnunetv2'} shadows 2." in result.stdout


@pytest.mark.plain_install
def test_doctor_names_missing_paths_and_trainers(monkeypatch, capsys):
    monkeypatch.delenv("nnUNet_results", raising=False)
    monkeypatch.setenv("nnUNet_extTrainer", "/nowhere")
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "PROBLEM  nnUNet_results: not set" in output and "PROBLEM  PromptMambaTrainer" in output
    assert "ok       Scan" in output and "ok       nnU-Net: 2." in output
