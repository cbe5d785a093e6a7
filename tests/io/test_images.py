"""Behaviour that all formats share."""

import gzip

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from nnunetv2_mamba.io.discovery import VOLUME_EXTENSIONS
from nnunetv2_mamba.io.geometry import is_same_grid
from nnunetv2_mamba.io.images import read_header, read_image, read_labels, write_image
from nnunetv2_mamba.utils.errors import InputError
from tests.io.samples import LABELS, make_oblique_image, save_nifti


@pytest.mark.parametrize("extension", VOLUME_EXTENSIONS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_reads_what_itk_writes(tmp_path, extension, dtype, is_compressed):
    path = tmp_path / f"Müller 1.2{extension}"
    sitk.WriteImage(make_oblique_image(LABELS.astype(dtype)), path, is_compressed)
    labels = read_labels(path.rename(tmp_path / f"Müller 1.2{extension.upper()}"))
    assert labels.GetPixelID() == sitk.sitkUInt8
    assert_array_equal(sitk.GetArrayFromImage(labels), LABELS)
    corner = (39, 29, 19)
    expected = make_oblique_image().TransformIndexToPhysicalPoint(corner)
    assert_allclose(labels.TransformIndexToPhysicalPoint(corner), expected, atol=1e-3)


@pytest.mark.parametrize("extension", VOLUME_EXTENSIONS)
@pytest.mark.parametrize("dimension", [2, 3])
def test_itk_reads_what_is_written(tmp_path, extension, dimension):
    image = make_oblique_image(LABELS.astype(np.int16) - 1)
    if dimension == 2:
        image = sitk.GetImageFromArray(LABELS[0])
        image.SetSpacing((0.5, 2))
        image.SetOrigin((7, -3))
        image.SetDirection((0, -1, 1, 0))
    image.SetMetaData("descrip", "Private Name")
    write_image(image, path := tmp_path / f"a{extension}")
    assert [file.name for file in tmp_path.iterdir()] == [path.name]
    for actual in (sitk.ReadImage(path), read_image(path)):
        assert is_same_grid(actual, image)
        assert_array_equal(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(image))
        assert not any("Private" in actual.GetMetaData(key) for key in actual.GetMetaDataKeys())


@pytest.mark.parametrize("extension", [*VOLUME_EXTENSIONS, ".tif", ".png", ".bmp"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.7, 0.98])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_truncated_file_is_rejected(tmp_path, extension, fraction, is_compressed):
    path = tmp_path / f"cut{extension}"
    image = sitk.GetImageFromArray(LABELS.reshape(150, -1) if extension in (".png", ".bmp") else LABELS)
    sitk.WriteImage(image, path, is_compressed)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=r"cut\..*truncated"):
        read_image(path)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha", ".png"])
def test_flipped_bit_never_changes_a_voxel(tmp_path, extension):
    path = tmp_path / f"a{extension}"
    expected = LABELS.reshape(150, -1) if extension == ".png" else LABELS
    sitk.WriteImage(sitk.GetImageFromArray(expected), path, useCompression=True)
    intact, rejected_count = path.read_bytes(), 0
    for bit_index in np.random.default_rng(0).integers(8 * 400, 8 * len(intact), 100):  # after any text header
        damaged = bytearray(intact)
        damaged[bit_index // 8] ^= 1 << bit_index % 8
        path.write_bytes(damaged)
        try:
            assert_array_equal(sitk.GetArrayFromImage(read_image(path)), expected)
        except InputError as error:
            assert path.name in str(error)
            rejected_count += 1
    assert rejected_count >= 95  # a few bits are padding


@pytest.mark.parametrize("extension", VOLUME_EXTENSIONS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("read", [read_image, read_labels])
def test_non_finite_voxels_are_rejected(tmp_path, extension, value, read):
    voxels = LABELS.astype(np.float32)
    voxels[3, 4, 5:8] = value
    sitk.WriteImage(make_oblique_image(voxels), tmp_path / f"a{extension}")
    with pytest.raises(InputError, match=r"a\..*3 NaN or infinite"):
        read(tmp_path / f"a{extension}")


@pytest.mark.parametrize("extension", [*VOLUME_EXTENSIONS, ".tif"])
@pytest.mark.parametrize("fraction", [0.5, 0.999])
def test_failed_write_keeps_the_existing_file(tmp_path, extension, fraction):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"a{extension}"
    write_image(make_oblique_image(), path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(path.stat().st_size * fraction), limits[1]))
    try:
        with pytest.raises(InputError, match=r"a\..*cannot be written"):
            write_image(make_oblique_image(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("array", "cause"), [(LABELS / 2.5, "probabilities"), (LABELS * 0.9, "integers"), (LABELS - 1.0, "between 0 and")]
)
def test_values_that_are_not_labels_are_rejected(tmp_path, array, cause):
    sitk.WriteImage(make_oblique_image(array), tmp_path / "a.nrrd")
    with pytest.raises(InputError, match=rf"a\.nrrd.*{cause}"):
        read_labels(tmp_path / "a.nrrd")


@pytest.mark.parametrize("factor", [0.996, 299.9999])
def test_labels_within_rounding_of_an_integer(tmp_path, factor):
    sitk.WriteImage(make_oblique_image(LABELS * factor), tmp_path / "a.nrrd")
    assert_array_equal(sitk.GetArrayFromImage(read_labels(tmp_path / "a.nrrd")), LABELS.astype(int) * round(factor))


def test_several_volumes_and_huge_sizes_are_rejected_from_the_header(tmp_path):
    with pytest.raises(InputError, match="several volumes"):
        read_header(save_nifti(tmp_path / "series.nii.gz", np.stack([LABELS] * 2)))
    header = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 4000 4000 4000\nencoding: raw\n\n"
    (tmp_path / "huge.nrrd").write_text(header)
    with pytest.raises(InputError, match="limit"):
        read_header(tmp_path / "huge.nrrd")


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("mm", 1), ("cm", 10), ("m", 1000), ("microns", 1e-3)])
def test_big_endian_nrrd_with_length_units_and_shear(tmp_path, unit, mm_per_unit):
    header = (
        "NRRD0005\ntype: short\ndimension: 3\nspace: right-anterior-superior\nsizes: 40 30 20\nendian: big\n"
        "space directions: (2,0,0) (0,3,1) (0,0,4)\nspace origin: (5,6,7)\nencoding: gzip\n"
        f'space units: "{unit}" "{unit}" "{unit}"\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + gzip.compress(LABELS.astype(">i2").tobytes()))
    image = read_image(tmp_path / "a.nrrd")
    assert_array_equal(sitk.GetArrayFromImage(image), LABELS)
    assert_allclose(image.TransformIndexToPhysicalPoint((1, 2, 3)), np.array([-7, -12, 21]) * mm_per_unit)
