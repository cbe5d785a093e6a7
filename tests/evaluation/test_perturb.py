import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from PIL import Image
from pytest import approx

from nnunetv2_mamba.evaluation.perturb import perturb
from nnunetv2_mamba.evaluation.settings import DEGRADATIONS, Degradation
from nnunetv2_mamba.io.geometry import is_same_grid
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import (
    make_blob_mask,
    make_box_mask,
    make_image,
    read_array,
    run_command,
    save_images,
    save_json,
)

SCAN = make_blob_mask(0, fraction=0.5).astype(np.int16) * 200 - 40


def degrade_scan(directory, scan, kind, **settings):
    scans = save_images(directory / "scans", {"a_0000": scan})
    return sitk.ReadImage(perturb(scans, directory / "out", [kind], Degradation(**settings))[kind] / "a_0000.nii.gz")


@pytest.mark.parametrize(
    ("scan", "window", "sigma"),
    [(SCAN, None, 20), (SCAN / 200, None, 0.1), ((SCAN + 41).astype(np.uint8), None, 20), (SCAN, (0, 50), 5)],
)
def test_noise_is_a_tenth_of_the_range_and_never_clipped(tmp_path, scan, window, sigma):
    scan = scan.copy()
    scan[5, 5, 5] = 255  # one outlier must not set the range
    noise = sitk.GetArrayFromImage(degrade_scan(tmp_path, scan, "noise", window=window)) - scan
    assert noise.std() == approx(sigma, rel=0.02) and abs(noise.mean()) < sigma / 40


@pytest.mark.parametrize("orientation", ["LPS", "PIR"])
def test_motion_spreads_a_point_along_the_superior_axis(tmp_path, orientation):
    point = make_box_mask((6, 8, 8)) * 4.0 + 1
    scan = sitk.DICOMOrient(make_image(point), orientation)
    blurred = sitk.DICOMOrient(degrade_scan(tmp_path, scan, "motion", motion_mm=12), "LPS")
    expected = np.ones(point.shape)
    expected[4:9, 8, 8] += [0.5, 1, 1, 1, 0.5]  # 12 mm is four slices
    assert sitk.GetArrayFromImage(blurred) == approx(expected, abs=1e-4)


def test_masking_fills_one_box_of_the_requested_size(tmp_path):
    scan = np.full((20, 40, 60), 7.0)
    masked = sitk.GetArrayFromImage(degrade_scan(tmp_path, scan, "masking", boxes=1, box_side=0.25, window=(2, 9)))
    assert np.count_nonzero(masked == 2) == 5 * 10 * 15 == np.count_nonzero(masked != 7)


@pytest.mark.parametrize("kind", DEGRADATIONS)
@pytest.mark.parametrize("part", [np.s_[:], 5], ids=["3d", "2d"])
def test_skull_stripped_background_stays_zero(tmp_path, kind, part):
    scan = np.pad(SCAN[part] + 100, 3)
    copy = sitk.GetArrayFromImage(degrade_scan(tmp_path, scan, kind))
    assert not copy[scan == 0].any() and (copy != scan).any()


def test_copies_depend_on_seed_and_case_only(tmp_path):
    def add_noise(name, cases, seed):
        scans = save_images(tmp_path / name, {f"{case}_0000": SCAN for case in cases})
        directory = perturb(scans, tmp_path / f"{name}_out", ["noise"], Degradation(seed), workers=1)["noise"]
        return [read_array(directory / f"{case}_0000.nii.gz") for case in cases]

    (first, second), [alone], [reseeded] = (
        add_noise("both", "ab", 0),
        add_noise("one", "b", 0),
        add_noise("seed", "b", 1),
    )
    assert np.array_equal(second, alone)
    assert not np.array_equal(first, second) and not np.array_equal(second, reseeded)


@pytest.mark.parametrize("record", ["dataset.json", "imagesTs/prompts.json"])
def test_prompt_channel_and_its_record_are_kept(tmp_path, record):
    scans = save_images(tmp_path / "imagesTs", {"a_0000": SCAN, "a_0001": make_blob_mask(1)}, ".nrrd", oblique=True)
    prompts = {"prompt_channel": 1, "prompt_is_oracle": True}
    save_json(tmp_path / record, {"labels": {"background": 0}, **prompts})
    assert run_command("perturb", scans, "-o", tmp_path / "out") == 0
    for directory in (tmp_path / "out" / kind for kind in DEGRADATIONS):
        assert (directory / "a_0001.nrrd").read_bytes() == (scans / "a_0001.nrrd").read_bytes()
        assert json.loads((directory / "prompts.json").read_text()) == prompts
        assert is_same_grid(read_header(directory / "a_0000.nrrd"), read_header(scans / "a_0000.nrrd"))
        assert not np.array_equal(read_array(directory / "a_0000.nrrd"), SCAN)


@pytest.mark.parametrize(("extension", "dtype"), [(".png", np.uint8), (".png", np.uint16), (".tif", np.uint8)])
def test_2d_copies_are_readable_by_nnunet(tmp_path, extension, dtype):
    scale = 1 if dtype is np.uint8 else 200
    scan = (make_blob_mask(0, (80, 90), 0.5).astype(dtype) * 100 + 80) * scale
    (tmp_path / "scans").mkdir()
    Image.fromarray(scan).save(tmp_path / "scans" / f"a_0000{extension}")
    copies = {
        kind: NaturalImage2DIO().read_images([directory / f"a_0000{extension}"])[0][0, 0]
        for kind, directory in perturb(tmp_path / "scans", tmp_path / "out").items()
    }
    assert (copies["noise"] - scan).std() == approx(10 * scale, rel=0.03)
    assert 0.05 < np.mean(copies["masking"] != scan) < 0.32 and copies["motion"].std() < 0.8 * scan.std()


def test_colour_channels_get_independent_noise_that_saturates(tmp_path):
    scan = np.full((60, 70, 3), (100, 150, 250), np.uint8)
    (tmp_path / "scans").mkdir()
    Image.fromarray(scan).save(tmp_path / "scans/a_0000.png")
    directory = perturb(tmp_path / "scans", tmp_path / "out", ["noise"], Degradation(window=(0, 100)))["noise"]
    red, green, blue = (np.array(Image.open(directory / "a_0000.png")) - scan.astype(int)).reshape(-1, 3).T
    assert (red.std(), green.std()) == approx((10, 10), rel=0.05) and abs(np.corrcoef(red, green)[0, 1]) < 0.1
    assert blue.max() == 5 and blue.min() > -60  # no overflow


def test_sheared_geometry_is_kept(tmp_path):
    affine = np.array([[2, 0, 0, -30], [0, 1.9, 0, -30], [0, 0.6, 2.5, 10], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(SCAN, affine), tmp_path / "a_0000.nii.gz")
    directory = perturb(tmp_path, tmp_path / "out", ["motion"])["motion"]
    assert nibabel.load(directory / "a_0000.nii.gz").affine == approx(affine)


@pytest.mark.parametrize("prompt_channel", [None, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_nifti_voxels_are_rejected(tmp_path, value, prompt_channel):
    scans, voxels = save_images(tmp_path / "scans", {"a_0000": SCAN}), SCAN.astype(np.float32)
    voxels[3, 4, 5] = value
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), scans / "a_0001.nii.gz")
    with pytest.raises(InputError, match=r"a_0001\.nii\.gz: .*NaN"):
        perturb(scans, tmp_path / "out", prompt_channel=prompt_channel, workers=1)
    assert not (tmp_path / "out").exists()


def test_bad_input_changes_nothing(tmp_path):
    scans = save_images(tmp_path / "scans", {"a_0000": SCAN, "b_0000": SCAN * np.nan}, ".nrrd")
    with pytest.raises(InputError, match="not empty"):
        perturb(scans, scans)
    with pytest.raises(InputError, match=r"b_0000\.nrrd: .*NaN"):
        perturb(scans, tmp_path / "out", workers=1)
    with pytest.raises(InputError, match="sigma must be"):
        Degradation(sigma=float("nan"))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a_0000.nrrd", "b_0000.nrrd", "scans"]
