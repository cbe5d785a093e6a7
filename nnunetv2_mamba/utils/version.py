"""This package's name and version, as output files record them."""

from importlib.metadata import PackageNotFoundError, version

DISTRIBUTION_NAME = "nnunetv2-mamba"


def get_package_version() -> str:
    """Get the installed version. `make gpu-check` runs a checkout that is not installed."""
    try:
        return version(DISTRIBUTION_NAME)
    except PackageNotFoundError:
        return "source"
