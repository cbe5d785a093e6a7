"""The spatial transform against batchgeneratorsv2's, with equal parameters."""

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from scipy import ndimage, stats

from nnunetv2_mamba.data import spatial
from nnunetv2_mamba.data.spatial import PatchTransform, SpatialAugmentation, compute_control_points
from nnunetv2_mamba.ops.resample import torch_backend
from tests.tiny import DEVICE

CASE_SHAPE = (20, 36, 30)
LABEL_VALUES = list(range(6))


@pytest.fixture(autouse=True, params=["default", "torch"])
def backend(request, monkeypatch):
    if request.param == "torch":  # the default on a GPU
        monkeypatch.setattr(spatial, "resample_patch", torch_backend.resample_patch)


@pytest.fixture
def case():
    """Two image channels, and labels from -1 to 5 in blobs with scattered single voxels."""
    noise = ndimage.gaussian_filter(np.random.normal(size=(7, *CASE_SHAPE)), (0, 2, 2, 2))
    labels = np.where(np.random.uniform(size=CASE_SHAPE) < 0.02, 5, noise.argmax(0) - 1)
    return torch.randn(2, *CASE_SHAPE), torch.from_numpy(labels).short()[None]


def transform_case(case, start, patch_size, control_points):
    transform = PatchTransform(start, patch_size, CASE_SHAPE, control_points)
    image, labels = transform.apply(*(tensor[:, *transform.box].to(DEVICE) for tensor in case), LABEL_VALUES)
    return image.cpu(), labels.cpu()


@pytest.mark.parametrize("in_plane", [False, True])
@pytest.mark.parametrize("patch_size", [(20, 16, 12), (20, 44, 30)], ids=["inside", "padded"])
@pytest.mark.parametrize(("angles", "scale"), [((0.4, -0.3, 0.2), 1.0), ((0, 0, 0), 0.73), ((2.5, 0.1, -0.5), 1.37)])
def test_rotation_and_scaling_equal_batchgenerators(case, in_plane, patch_size, angles, scale):
    size = patch_size[1:] if in_plane else patch_size
    reference = SpatialTransform(
        size, 0, False, p_rotation=1, p_scaling=1, scaling=scale, border_mode_seg="constant", padding_value_seg=-1,
        rotation=lambda image, dim: angles[0 if in_plane else dim],
    )  # fmt: skip
    image, labels = (tensor.flatten(0, 1) if in_plane else tensor for tensor in case)
    expected = reference(image=image, segmentation=labels)
    start = np.subtract(CASE_SHAPE, patch_size) // 2
    image, labels = transform_case(case, start, patch_size, compute_control_points(size, angles, scale))
    torch.testing.assert_close(image, expected["image"].view_as(image), atol=1e-3, rtol=0)
    assert (labels != expected["segmentation"].view_as(labels)).float().mean() < 1e-3  # it rounds scores to float16


@pytest.mark.parametrize("start", [(2, 3, 4), (-5, 30, -1), (15, -7, 25)])
@pytest.mark.parametrize("resampled_axes", [0, 2, 3])
def test_a_crop_and_an_identity_transform_equal_slicing_of_the_padded_case(case, start, resampled_axes):
    patch_size = (8, 16, 12)
    points = compute_control_points(patch_size[-resampled_axes:], (0, 0, 0), 1) if resampled_axes else None
    box = [slice(first + 20, first + 20 + size) for first, size in zip(start, patch_size, strict=True)]
    for actual, tensor, padding in zip(transform_case(case, start, patch_size, points), case, (0, -1), strict=True):
        expected = torch.nn.functional.pad(tensor, [20] * 6, value=padding)[:, *box]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_elastic_deformation_moves_image_and_labels_alike():
    labels = torch.zeros(1, *CASE_SHAPE, dtype=torch.int16)
    labels[:, 5:15, 9:27, 8:22] = 1
    points = SpatialAugmentation(
        (0, 0), elastic_probability=1, rotation_probability=1, scaling_probability=0
    ).sample_control_points(CASE_SHAPE)
    image, deformed = transform_case((labels.float(), labels), (0, 0, 0), CASE_SHAPE, points)
    assert 50 < ((deformed == 1) != labels).sum() < 0.3 * labels.sum()
    assert ((image > 0.5) != (deformed == 1)).sum() < 5


def test_parameters_have_nnunets_distribution():
    reference = SpatialTransform(
        (3, 3, 3), 0, False, p_rotation=0.2, rotation=(-0.5, 0.5), p_scaling=0.2, scaling=(0.7, 1.4),
        p_synchronize_scaling_across_axes=1,
    )  # fmt: skip
    expected = [reference.get_parameters(image=torch.zeros(1, 3, 3, 3))["affine"] for _ in range(2000)]
    expected = np.array([matrix for matrix in expected if matrix is not None])
    points = [SpatialAugmentation((-0.5, 0.5)).sample_control_points((3, 3, 3)) for _ in range(2000)]
    actual = np.array([each[:, [4, 2, 2], [2, 4, 2], [2, 2, 4]] for each in points if each is not None])
    assert len(actual) == pytest.approx(len(expected), rel=0.1)
    for row, column in np.ndindex(3, 3):
        assert stats.ks_2samp(actual[:, row, column].round(6), expected[:, row, column].round(6)).pvalue > 1e-3
