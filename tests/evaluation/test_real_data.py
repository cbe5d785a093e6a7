import numpy as np
import pytest
import SimpleITK as sitk
from pytest import approx

from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.io.geometry import make_image_like, reorient_to_reference
from nnunetv2_mamba.io.images import read_image, read_labels
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import save_images
from tests.evaluation.test_metrics import compute_monai_hd95

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_all_204_multiple_sclerosis_lesions_are_detected(real_data):
    labels = real_data / "Dataset503_BrainMS/labelsTr"
    result = evaluate(labels, labels, workers=1).labels["lesion"]
    assert (result.reference_lesions, result.detected_lesions, result.means["hd95_mm"].mean) == (204, 204, 0)


def test_detection_columns_equal_separate_evaluations(real_data, tmp_path):
    labels, shifted = real_data / "Dataset503_BrainMS/labelsTr", {}
    for path in labels.glob("*.nii.gz"):
        image = sitk.ReadImage(path)
        shifted[path.name.split(".")[0]] = make_image_like(np.roll(sitk.GetArrayFromImage(image), 1, 2), image)
    predictions = save_images(tmp_path, shifted)
    detections = evaluate(labels, predictions, workers=1).labels["lesion"].detection
    assert [detection.detected_lesions for detection in detections] == [181, 181, 60]
    for detection in detections[:1]:
        result = evaluate(labels, predictions, rules=LesionRules(detection.iou_threshold), workers=1).labels["lesion"]
        assert (detection.false_positives, detection.pooled) == (result.false_positives, result.pooled)


@pytest.mark.parametrize(
    "name",
    [
        "sub-strokecase0009_ses-0001_msk.nii.gz",
        "brain2_label.nrrd",
        "breast1_label.nrrd",
        "mslesseg_18_float_mask.nii.gz",
    ],
)
def test_unusual_masks_agree_with_monai_and_itk(real_data, tmp_path, name):
    source = real_data / "odd_files" / name
    image = sitk.Cast(sitk.ReadImage(source), sitk.sitkUInt8)
    array = sitk.GetArrayFromImage(image)
    shifted = np.roll(array, (1, 2, -1), (0, 1, 2))
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(image, make_image_like(shifted, image))
    (tmp_path / name).write_bytes(source.read_bytes())
    reoriented = sitk.DICOMOrient(make_image_like(shifted, image), "PIR")
    [case] = evaluate(tmp_path, save_images(tmp_path / "predicted", {name.split(".")[0]: reoriented}, ".mha")).cases
    assert case.dice == approx(overlap.GetDiceCoefficient())
    assert case.hd95_mm == approx(compute_monai_hd95(array, shifted, image.GetSpacing()[::-1]), rel=1e-4)


def test_unusable_images_are_rejected(real_data):
    directory = real_data / "odd_files"
    flair, mask = (directory / f"sub-strokecase0009_ses-0001_{kind}.nii.gz" for kind in ("flair", "msk"))
    with pytest.raises(InputError, match="different grid"):
        reorient_to_reference(read_image(flair), read_labels(mask), flair, mask)
    with pytest.raises(InputError, match="several volumes"):
        read_labels(directory / "example4d.nii.gz")
    with pytest.raises(InputError, match=r"isles22_dwi\.mha.*labels"):
        read_labels(directory / "isles22_dwi.mha")
