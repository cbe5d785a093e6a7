import nibabel
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnunetv2_mamba.datasets.coarsening import coarsen_mask

SPACING = (2.0, 2.5, 4.0)
POSITIONS = np.moveaxis(np.indices((100, 72, 40)), 0, -1) * SPACING


def make_ball(centre, radius):
    return np.linalg.norm(POSITIONS - centre, axis=-1) <= radius


ORGAN = make_ball((80, 90, 80), 65)


@pytest.mark.parametrize("seed", range(5))
def test_tumours_inside_the_organ_do_not_change_the_prompt(seed):
    rng = np.random.default_rng(seed)
    holes = np.any([make_ball(rng.uniform(-15, 15, 3) + 85, rng.uniform(3, 25)) for _ in range(4)], axis=0)
    assert_array_equal(coarsen_mask(ORGAN & ~holes, SPACING), coarsen_mask(ORGAN, SPACING))


def test_concavities_and_cuts_in_a_flat_face_do_not_change_the_prompt():
    organ = np.zeros(ORGAN.shape, bool)
    organ[10:80, 10:60, 5:35] = True
    without_tumours = organ & ~make_ball((80, 25, 80), 35)
    without_tumours[55:70] = False  # a 30 mm tumour that splits the organ
    assert_array_equal(coarsen_mask(without_tumours, SPACING), coarsen_mask(organ, SPACING))


def test_a_tumour_on_a_curved_face_removes_at_most_a_spherical_cap():
    tumour = make_ball((80, 90, 135), 15) & ORGAN
    is_below_cap = POSITIONS[..., 2] < 140
    assert coarsen_mask(ORGAN & ~tumour, SPACING)[tumour & is_below_cap].all()


def test_the_prompt_contains_the_organ_and_stays_close_to_it():
    prompt = coarsen_mask(ORGAN, SPACING)
    assert prompt[ORGAN].all() and not prompt[~make_ball((80, 90, 80), 65 + 20)].any()


def test_distant_organs_are_not_merged():
    assert not coarsen_mask(make_ball((25, 90, 80), 20) | make_ball((170, 90, 80), 20), SPACING)[35:60].any()


def test_storage_order_does_not_matter():
    organ = ORGAN | make_ball((150, 60, 40), 25)
    reoriented = coarsen_mask(organ[::-1, :, ::-1].T, SPACING[::-1])
    assert_array_equal(reoriented.T[::-1, :, ::-1], coarsen_mask(organ, SPACING))


@pytest.mark.parametrize("shape", [(30, 40, 1), (30, 40), (1, 1, 1), (30, 40, 9)])
def test_empty_and_flat_masks(shape):
    organ = np.zeros(shape, bool)
    assert not coarsen_mask(organ, SPACING[: len(shape)]).any()
    organ[0] = True
    assert coarsen_mask(organ, SPACING[: len(shape)])[0].all()


@pytest.mark.parametrize("case", ["004", "033", "040", "046"])  # the largest tumour burdens
def test_real_livers_with_and_without_their_tumours(real_data, case):
    image = nibabel.load(real_data / "Dataset501_LiverLiTS" / "labelsTr" / f"liver_{case}.nii.gz")
    labels, spacing = np.asarray(image.dataobj), image.header.get_zooms()
    without_tumours, with_tumours = coarsen_mask(labels == 1, spacing), coarsen_mask(labels > 0, spacing)
    assert np.count_nonzero(without_tumours != with_tumours) < 0.02 * np.count_nonzero(with_tumours)
    assert without_tumours[labels == 2].mean() > 0.95
