import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal

from nnunetv2_mamba.io.geometry import get_index_to_patient_affine, make_image_like, reorient_to_reference
from nnunetv2_mamba.io.images import read_header, read_image, read_labels, write_image
from nnunetv2_mamba.utils.errors import InputError
from tests.io.samples import AXIAL, LABELS, MIRRORED, RAS_TO_LPS, TILTED, save_nifti

NEARLY_ORTHOGONAL = AXIAL + np.outer([1, 0, 0, 0], [0, 2.8e-4, 0, 0])
HEADERS = {  # name: (arguments of save_nifti, the RAS affine in mm)
    "gantry tilt": ({"sform": TILTED, "qform": TILTED}, TILTED),
    "nearly orthogonal": ({"sform": NEARLY_ORTHOGONAL}, NEARLY_ORTHOGONAL),
    "sform before qform": ({"sform": AXIAL, "qform": MIRRORED}, AXIAL),
    "qform only": ({"sform": None, "qform": MIRRORED}, MIRRORED),
    "zero sform": ({"sform": np.zeros((4, 4)), "qform": MIRRORED}, MIRRORED),
    "no transform": ({"sform": None}, np.diag([-0.8, -0.8, 2.5, 1])),
    "NIfTI-2": ({"image_class": nibabel.Nifti2Image}, AXIAL),
    "metres": ({"sform": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AXIAL, "units": "meter"}, AXIAL),
    "microns": ({"sform": np.diag([1e3, 1e3, 1e3, 1]) @ AXIAL, "units": "micron"}, AXIAL),
}


@pytest.mark.parametrize(("arguments", "expected"), HEADERS.values(), ids=HEADERS)
def test_affine_is_read_and_written(tmp_path, arguments, expected):
    image = read_labels(save_nifti(tmp_path / "a.nii.gz", **arguments))
    assert_array_equal(sitk.GetArrayFromImage(image), LABELS)
    assert_allclose(get_index_to_patient_affine(image), RAS_TO_LPS @ expected, atol=1e-5)
    write_image(image, tmp_path / "copy.nii.gz")
    assert_allclose(nibabel.load(tmp_path / "copy.nii.gz").affine, expected, atol=1e-5)
    assert sitk.ReadImage(tmp_path / "copy.nii.gz").GetSize() == image.GetSize()


@pytest.mark.parametrize("arguments", [arguments for arguments, _ in HEADERS.values()], ids=HEADERS)
def test_mask_gets_both_transforms_of_its_template(tmp_path, arguments):
    scan_path, mask_path = save_nifti(tmp_path / "a.nii", LABELS * 0.3, **arguments), tmp_path / "mask.nii.gz"
    write_image(make_image_like(LABELS, read_header(scan_path)), mask_path, template=scan_path)
    scan, mask = nibabel.load(scan_path), nibabel.load(mask_path)
    assert type(mask) is type(scan) and mask.header.get_xyzt_units() == scan.header.get_xyzt_units()
    assert_array_equal(mask.header.get_sform(), scan.header.get_sform())
    assert_array_equal(mask.header.get_qform(), scan.header.get_qform())
    assert all(mask.header[code] == scan.header[code] for code in ("sform_code", "qform_code"))
    assert_array_equal(np.asarray(mask.dataobj).T, LABELS)
    assert b"Private" not in gzip.decompress(mask_path.read_bytes())


@pytest.mark.parametrize(("sform", "qform"), [(AXIAL, MIRRORED), (TILTED, TILTED)])
def test_mask_saved_by_itk_matches_its_source_by_index(tmp_path, sform, qform):
    source, derived = save_nifti(tmp_path / "a.nii", sform=sform, qform=qform), tmp_path / "derived.nii"
    sitk.WriteImage(make_image_like(LABELS, sitk.ReadImage(source)), derived)
    for path, reference in [(derived, source), (source, derived)]:
        aligned = reorient_to_reference(read_labels(path), read_labels(reference), path, reference)
        assert_array_equal(sitk.GetArrayFromImage(aligned), LABELS)


@pytest.mark.parametrize("max_label", [2, 117])
def test_labels_that_nibabel_scaled_to_uint8(tmp_path, max_label):
    expected = np.resize(np.arange(max_label + 1), LABELS.shape)
    path = save_nifti(tmp_path / "a.nii.gz", expected.astype(float), dtype=np.uint8)
    assert np.abs(nibabel.load(path).get_fdata().T - expected).max() > 3e-3
    assert_array_equal(sitk.GetArrayFromImage(read_labels(path)), expected)


def test_scaled_probabilities_are_not_labels(tmp_path):
    with pytest.raises(InputError, match="probabilities"):
        read_labels(save_nifti(tmp_path / "a.nii.gz", LABELS / 2, dtype=np.uint8))


def test_big_endian_scaled_image_with_a_header_extension(tmp_path):
    image = nibabel.Nifti1Image(LABELS.T * 700.5 - 1024, AXIAL, nibabel.Nifti1Header(endianness=">"), dtype=np.int16)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"text" * 100))
    nibabel.save(image, tmp_path / "a.nii")
    expected = nibabel.load(tmp_path / "a.nii").get_fdata().T
    assert_allclose(sitk.GetArrayFromImage(read_image(tmp_path / "a.nii")), expected, atol=1e-3)


def test_compressed_file_is_not_confused_with_the_uncompressed_one_beside_it(tmp_path):
    plain, compressed = save_nifti(tmp_path / "a.nii", LABELS + 1), save_nifti(tmp_path / "a.nii.gz")
    assert_array_equal(sitk.GetArrayFromImage(read_image(compressed)), LABELS)
    compressed.write_bytes(gzip.compress(plain.read_bytes()[:-1]))
    with pytest.raises(InputError, match=r"truncated.*23,999 of 24,000"):
        read_image(compressed)
