"""nnU-Net's predictor on stored models: correct masks for any valid scan, and errors for the others."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from PIL import Image

from nnunetv2_mamba.datasets.phantoms import make_phantom
from nnunetv2_mamba.inference.readers import CheckedReader, VolumeReader
from nnunetv2_mamba.planning.intensities import ChannelExpectation
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import SHAPE, STORED_DIRECTORY, TRAINERS, compute_dice, edit_json, load_predictor, read_voxels

MODEL = STORED_DIRECTORY / "format_1" / TRAINERS[0]
SCAN, LABELS = make_phantom(5, SHAPE)
VOXELS = sitk.GetArrayFromImage(SCAN)
MRI_CHANNELS = [ChannelExpectation(name, "ZScoreNormalization", (-2000, 100), False) for name in ("T1", "T2", "PD")]


@pytest.fixture(scope="module")
def predictor():
    return load_predictor(MODEL)


def write_nifti(path, voxels=VOXELS, affine=None, image_class=nibabel.Nifti1Image):
    nibabel.save(image_class(voxels.T, np.diag([-2.0, -2, 4, 1]) if affine is None else affine), path)
    return path


def predict_files(predictor, paths, output_stem, **options):
    predictor.predict_from_files_sequential([list(map(str, paths))], [str(output_stem)], **options)
    return Path(f"{output_stem}.nii.gz")


@pytest.mark.parametrize(
    ("reader", "training_orientation"),
    [
        ("SimpleITKIO", "LPS"),
        ("SimpleITKIOWithReorient", "RAS"),
        ("NibabelIO", "LPS"),
        ("NibabelIOWithReorient", "RAS"),
    ],
)
def test_every_orientation_gives_the_stock_readers_mask_in_physical_space(tmp_path, reader, training_orientation):
    shutil.copytree(MODEL, tmp_path / "model")
    edit_json(tmp_path / "model" / "plans.json", lambda plans: plans.update(image_reader_writer=reader))
    predictor, stock_reader = load_predictor(tmp_path / "model"), recursive_find_reader_writer_by_name(reader)()
    sitk.WriteImage(SCAN, tmp_path / "scan.nii.gz")
    stock_input = stock_reader.read_images([str(tmp_path / "scan.nii.gz")])
    expected = predictor.predict_single_npy_array(*stock_input)
    assert (expected > 0).any() and (expected != expected[:, ::-1]).any()

    def read_in_training_orientation(path):
        return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), training_orientation))

    for orientation in ("LPS", "RAS", "SLA", "PIR"):
        scan, stem = sitk.DICOMOrient(SCAN, orientation), tmp_path / orientation
        sitk.WriteImage(scan, tmp_path / "scan.nii.gz")
        mask_path = predict_files(predictor, [tmp_path / "scan.nii.gz"], stem, save_probabilities=True)
        mask = sitk.ReadImage(mask_path)
        assert (mask.GetSize(), mask.GetOrigin()) == (scan.GetSize(), scan.GetOrigin())
        np.testing.assert_array_equal(read_in_training_orientation(mask_path), expected)
        # Saved probabilities are in a stock model's axis order, and nnUNetv2_ensemble can write their mask.
        np.testing.assert_array_equal(np.load(f"{stem}.npz")["probabilities"].argmax(0), expected)
        merge_files([f"{stem}.npz"], f"{stem}_merged", ".nii.gz", stock_reader, predictor.label_manager)
        np.testing.assert_array_equal(read_in_training_orientation(f"{stem}_merged.nii.gz"), expected)


def test_an_array_in_another_orientation_writes_no_mask(predictor, tmp_path):
    for orientation in ("LPS", "RAS"):
        sitk.WriteImage(sitk.DICOMOrient(SCAN, orientation), tmp_path / f"{orientation}.nrrd")
    native, mirrored = (SimpleITKIO().read_images([str(tmp_path / f"{name}.nrrd")]) for name in ("LPS", "RAS"))
    predictor.predict_single_npy_array(*native, None, str(tmp_path / "native"))
    assert compute_dice(read_voxels(tmp_path / "native.nii.gz") > 0, sitk.GetArrayFromImage(LABELS) > 0) > 0.85
    with pytest.raises(InputError, match=r"orientation RAS, and the model was trained in LPS"):
        predictor.predict_single_npy_array(*mirrored, None, str(tmp_path / "mirrored"))
    assert not (tmp_path / "mirrored.nii.gz").exists()


@pytest.mark.parametrize("header", ["sheared", "conflicting_qform", "nifti2", "metres"])
def test_the_mask_has_the_scans_header_geometry(predictor, tmp_path, header):
    expected = read_voxels(predict_files(predictor, [write_nifti(tmp_path / "plain.nii.gz")], tmp_path / "expected"))
    affine = np.diag([-2.0, -2, 4, 1])
    affine[:3, 3] = 30, -20, 10
    if header == "sheared":
        affine[1:3, 2] = 4 * np.sin(0.3), 4 * np.cos(0.3)
    if header == "metres":
        affine[:3] /= 1000
    scan = (nibabel.Nifti2Image if header == "nifti2" else nibabel.Nifti1Image)(VOXELS.T, affine)
    scan.header.set_xyzt_units("meter" if header == "metres" else "mm")
    if header == "conflicting_qform":
        scan.set_qform(np.diag([2.0, -2, 4, 1]), "scanner")
    nibabel.save(scan, tmp_path / "scan.nii.gz")
    mask = nibabel.load(predict_files(predictor, [tmp_path / "scan.nii.gz"], tmp_path / "mask"))
    assert type(mask) is type(scan) and mask.header.get_xyzt_units() == scan.header.get_xyzt_units()
    np.testing.assert_allclose(mask.get_sform(), scan.get_sform())
    np.testing.assert_allclose(mask.get_qform(), scan.get_qform())
    np.testing.assert_array_equal(mask.get_fdata().T, expected)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a_0000.nii.gz": np.where(VOXELS > 130, np.nan, VOXELS)}, r"a_0000\.nii\.gz: contains \d+ NaN"),
        ({"a_0000.nii.gz": VOXELS + 1024}, rf"a_0000\.nii\.gz has the intensity range {VOXELS.min() + 1024} to"),
        ({"a_0000.nii.gz": VOXELS / 500}, r"a_0000\.nii\.gz has the intensity range -2"),
        ({"a_0001.nii.gz": VOXELS}, r"a_0001\.nii\.gz would be read as channel 0.* a_0000\.nii\.gz \(CT\)"),
        ({"a_0000.nii.gz": VOXELS, "a_0001.nii.gz": VOXELS}, r"a_0001\.nii\.gz: found 2 channel\(s\).* expects 1"),
        ({"a_0000.nii.gz": VOXELS, "a_0000.nii": VOXELS}, r"a_0000\.nii\.gz and .*a_0000\.nii are the same channel"),
    ],
)
def test_an_invalid_case_names_its_file_and_writes_no_mask(predictor, tmp_path, files, message):
    paths = [write_nifti(tmp_path / name, voxels) for name, voxels in files.items()]
    with pytest.raises(InputError, match=message):
        predict_files(predictor, [path for path in paths if path.suffix == ".gz"], tmp_path / "mask")
    assert not (tmp_path / "mask.nii.gz").exists()


def test_a_truncated_file_is_rejected(predictor, tmp_path):
    path = write_nifti(tmp_path / "a_0000.nii.gz")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"a_0000\.nii\.gz.*truncated"):
        predict_files(predictor, [path], tmp_path / "mask")


def test_a_preprocessed_array_with_extra_channels_is_rejected(predictor):
    with pytest.raises(InputError, match=r"0000: CT"):
        predictor.predict_logits_from_preprocessed_data(torch.zeros(2, *SHAPE))


def test_channels_must_cover_the_same_voxels(tmp_path):
    reader, shifted = VolumeReader(SimpleITKIO(), MRI_CHANNELS[:2], "LPS"), sitk.Image(SCAN)
    shifted.SetOrigin((6, 0, 0))
    paths = [str(tmp_path / f"a_000{channel}.nii.gz") for channel in range(2)]
    sitk.WriteImage(SCAN, paths[0])
    sitk.WriteImage(sitk.DICOMOrient(SCAN, "PIR"), paths[1])
    np.testing.assert_array_equal(reader.read_images(paths)[0], [VOXELS, VOXELS])
    sitk.WriteImage(shifted, paths[1])
    with pytest.raises(InputError, match=r"a_0001\.nii\.gz is on a different grid from .*a_0000\.nii\.gz: origin"):
        reader.read_images(paths)
    with pytest.raises(InputError, match=r"found 1 channel.* a_0001\.nii\.gz \(T2\)"):
        reader.read_images(paths[:1])


@pytest.mark.parametrize(("size", "extension"), [((9, 7), ".nii.gz"), ((9, 7, 5), ".gipl"), ((9, 7, 5), ".mha")])
def test_other_formats_are_read_and_written_as_by_the_stock_reader(tmp_path, size, extension):
    image = sitk.GetImageFromArray(np.random.randint(0, 3, size[::-1], np.uint8))
    image.SetSpacing((0.5, 2, 3)[: len(size)])
    scan_path, mask_path = (str(tmp_path / f"{name}{extension}") for name in ("scan", "mask"))
    sitk.WriteImage(image, scan_path)
    reader = VolumeReader(SimpleITKIO(), MRI_CHANNELS[:1], "LPS")
    (voxels, properties), expected = reader.read_images([scan_path]), SimpleITKIO().read_images([scan_path])
    np.testing.assert_array_equal(voxels, expected[0])
    assert properties["spacing"] == expected[1]["spacing"]
    reader.write_seg(voxels[0], mask_path, properties)
    np.testing.assert_array_equal(read_voxels(mask_path), read_voxels(scan_path))


def test_a_colour_png_counts_as_three_channels(tmp_path):
    pixels, path = np.random.randint(0, 256, (20, 30, 3), np.uint8), tmp_path / "a_0000.png"
    Image.fromarray(pixels).save(path)
    stock_reader = recursive_find_reader_writer_by_name("NaturalImage2DIO")()
    reader = CheckedReader(stock_reader, MRI_CHANNELS)
    np.testing.assert_array_equal(reader.read_images([str(path)])[0][:, 0], pixels.transpose(2, 0, 1))
    with pytest.raises(InputError, match=r"a_0000\.png: found 3 channel"):
        CheckedReader(stock_reader, MRI_CHANNELS[:1]).read_images([str(path)])
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match=r"a_0000\.png"):
        reader.read_images([str(path)])


def test_training_records_the_scans_units_and_orientation(isolated_workspace, tmp_path):
    plans_path = isolated_workspace.get_preprocessed_directory() / "nnUNetPlans.json"
    edit_json(plans_path, lambda plans: plans.update(image_reader_writer="SimpleITKIO"))
    trainer = isolated_workspace.create_trainer(TRAINERS[0], num_epochs=1)
    trainer.run_training()
    saved = json.loads(Path(trainer.output_folder_base, "plans.json").read_text())
    preprocessed_by_reorienting_reader = "Reorient" in (plans_path.parent / "dataset_fingerprint.json").read_text()
    assert saved["mamba_orientation"] == ("RAS" if preprocessed_by_reorienting_reader else "LPS")
    assert saved["mamba_hounsfield_channels"] == [0]
    # Validation must accept every preprocessed case, including those in a minority orientation.
    assert trainer.plans_manager.image_reader_writer_class is SimpleITKIO
    mri = write_nifti(tmp_path / "mri.nii.gz", np.abs(VOXELS.clip(0) * 3))
    with pytest.raises(InputError, match="not in Hounsfield units"):
        predict_files(load_predictor(trainer.output_folder_base), [mri], tmp_path / "mask")
