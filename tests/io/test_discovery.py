import pytest

from nnunetv2_mamba.io.discovery import find_images, find_scans
from nnunetv2_mamba.utils.errors import InputError


def test_channels_are_grouped_and_unrelated_files_skipped(tmp_path):
    names = ["b_0001.nii.gz", "b_0000.nii.gz", "Zoe\u0308.MHA", "._b_0000.nii.gz", ".DS_Store", "b.npz", "b_0000.png"]
    for name in names:
        (tmp_path / name).touch()
    assert find_scans(tmp_path) == {
        "Zo\u00eb": {0: tmp_path / names[2]},
        "b": {0: tmp_path / names[1], 1: tmp_path / names[0]},
    }
    (tmp_path / "b_0000.nrrd").touch()
    with pytest.raises(InputError, match="both case 'b_0000'"):
        find_images(tmp_path)


def test_raster_files_are_found_where_there_are_no_volumes(tmp_path):
    for name in ["a.png", "b.TIFF", "b.json"]:
        (tmp_path / name).touch()
    assert find_images(tmp_path) == {"a": tmp_path / "a.png", "b": tmp_path / "b.TIFF"}
