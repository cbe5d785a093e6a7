"""Maps trainers/ and plans/ into the package, and writes the .pth file through which nnU-Net finds the trainers."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# Python runs this line at start-up. It appends the directory once, after the user's own entries.
DISCOVERY_LINE = (
    "import os, sys; mamba_directory = {directory}; "
    "mamba_entries = list(filter(None, os.environ.get('nnUNet_extTrainer', '').split(os.pathsep))); "
    "mamba_directory in mamba_entries or "
    "os.environ.update(nnUNet_extTrainer=os.pathsep.join([*mamba_entries, mamba_directory]))\n"
)
# `sitedir` is the directory of the running .pth file; setuptools' namespace packages read it the same way.
INSTALLED_DIRECTORY = "os.path.join(sys._getframe(1).f_locals['sitedir'], 'nnunetv2_mamba', 'trainers')"


class BuildWithDiscovery(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # an editable wheel packs install_lib and drops build_lib
            wheel_root = self.get_finalized_command("install").install_lib
            directory = ascii(str(Path(__file__).resolve().parent / "trainers"))
        else:
            wheel_root, directory = self.build_lib, INSTALLED_DIRECTORY
        Path(wheel_root, "nnunetv2_mamba.pth").write_text(DISCOVERY_LINE.format(directory=directory))


setup(
    packages=[*find_packages(include=["nnunetv2_mamba*"]), "nnunetv2_mamba.trainers", "nnunetv2_mamba.plans"],
    package_dir={"nnunetv2_mamba.trainers": "trainers", "nnunetv2_mamba.plans": "plans"},
    package_data={"": ["*.json", "*.html", "*.css", "py.typed"]},
    cmdclass={"build_py": BuildWithDiscovery},
)
