"""Operating points applied to probabilities, against nnU-Net's conversion and a direct SciPy implementation."""

import numpy as np
import pytest
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy import ndimage, special

from nnunetv2_mamba.evaluation.operating_point import LesionCriteria
from nnunetv2_mamba.evaluation.probabilities import compute_confidences, compute_label_map
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import make_image

NEIGHBOURHOOD = np.ones((3, 3, 3))
LABEL_DATASET = DatasetJson(labels={"background": 0, "liver": 1, "tumour": 2, "cyst": 3, "ignore": 4})
REGION_DATASET = DatasetJson(labels={"background": 0, "liver": [1, 2], "tumour": 2}, regions_class_order=[1, 2])


def make_probabilities(seed, dataset, dtype=np.float32, shape=(14, 30, 37)):
    is_softmax = dataset.regions_class_order is None
    noise = np.random.default_rng(seed).standard_normal((len(dataset.regions) + is_softmax, *shape))
    logits = 25 * ndimage.gaussian_filter(noise, (0, 1.2, 1.2, 1.2))
    logits[is_softmax:] -= 5
    return (special.softmax(logits, axis=0) if is_softmax else special.expit(logits)).astype(dtype)


def convert_like_nnunet(probabilities, dataset):
    manager = LabelManager(dataset.labels, dataset.regions_class_order)
    return manager.convert_probabilities_to_segmentation(probabilities)


def list_components(mask):
    components, count = ndimage.label(mask, NEIGHBOURHOOD)
    return [components == number for number in range(1, count + 1)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("dataset", [LABEL_DATASET, REGION_DATASET])
def test_without_criteria_the_labels_are_nnunets(dataset, dtype):
    probabilities = make_probabilities(0, dataset, dtype).transpose(0, 2, 3, 1)[:, ::-1]
    expected = convert_like_nnunet(probabilities, dataset)
    assert len(np.unique(expected)) == len(dataset.regions) + 1
    np.testing.assert_array_equal(compute_label_map(probabilities, dataset, 1.0), expected)


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("dataset", [LABEL_DATASET, REGION_DATASET])
def test_criteria_select_the_same_lesions_as_scipy(dataset, dtype, threshold):
    probabilities = make_probabilities(1, dataset, dtype)
    default = convert_like_nnunet(probabilities, dataset)
    contact = ndimage.binary_dilation(default == 1, NEIGHBOURHOOD)
    attached = [component for component in list_components(default == 2) if contact[component].any()]
    contact |= np.any(attached, axis=0)
    components = list_components(probabilities[2 if dataset is LABEL_DATASET else 1] > threshold)
    large = [component for component in components if component.sum() >= 3]
    kept = [component for component in large if contact[component].any()]
    assert 0 < len(kept) < len(large) < len(components)

    if dataset is LABEL_DATASET:
        expected = np.array([0, 1, 3])[probabilities[[0, 1, 3]].argmax(0)]
    else:
        expected = (probabilities[0] > 0.5).astype(int)
    expected[(default == 2) & ~contact & (expected == 1)] = 0
    expected[np.any(kept, axis=0)] = 2
    criteria = {"tumour": LesionCriteria(threshold=threshold, min_volume_mm3=2.1, organ="liver")}
    voxel_mm3 = float(np.float32(0.7))  # slightly below 0.7, as a header stores it
    np.testing.assert_array_equal(compute_label_map(probabilities, dataset, voxel_mm3, criteria), expected)


def test_a_voxel_above_two_thresholds_gets_the_more_probable_label():
    probabilities = np.array([[0.4, 0.4, 0.4, 0.9], [0, 0, 0, 0], [0.35, 0.25, 0.3, 0.05], [0.25, 0.35, 0.3, 0.05]])
    criteria = {"cyst": LesionCriteria(threshold=0.2), "tumour": LesionCriteria(threshold=0.2)}
    labels = compute_label_map(probabilities.reshape(4, 1, 1, 4), LABEL_DATASET, 1.0, criteria)
    assert labels.ravel().tolist() == [2, 3, 2, 0]


def test_a_scan_without_lesions_has_no_confidences():
    probabilities = np.zeros((2, 3, 4, 5), np.float16)
    labels = compute_label_map(probabilities, REGION_DATASET, 1.0, {"tumour": LesionCriteria(organ="liver")})
    assert not labels.any()
    assert compute_confidences(Volume.from_image(make_image(labels)), probabilities, REGION_DATASET, [2]).size == 0


def test_a_confidence_is_the_mean_probability_of_the_region():
    probabilities = make_probabilities(2, LABEL_DATASET)
    volume = Volume.from_image(make_image(compute_label_map(probabilities, LABEL_DATASET, 1.0)))
    components = sorted(list_components(volume.array >= 2), key=lambda component: -component.sum())
    expected = [probabilities[2:].sum(0)[component].mean() for component in components]
    np.testing.assert_allclose(compute_confidences(volume, probabilities, LABEL_DATASET, [2, 3]), expected, rtol=1e-5)
    assert compute_confidences(volume, probabilities[:2], REGION_DATASET, [1]) is None


@pytest.mark.parametrize(
    ("channel_count", "criteria", "message"),
    [
        (3, {}, r"shape \(2, z, y, x\)"),
        (2, {"lesion": LesionCriteria()}, "no label 'lesion'"),
        (2, {"liver": LesionCriteria(organ="tumour")}, "cannot be the organ"),
    ],
)
def test_criteria_and_probabilities_must_match_the_dataset(channel_count, criteria, message):
    with pytest.raises(InputError, match=message):
        compute_label_map(np.zeros((channel_count, 2, 2, 2), np.float32), REGION_DATASET, 1.0, criteria)
