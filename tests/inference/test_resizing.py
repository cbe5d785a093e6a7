"""`SeparableResampler` against the nnU-Net functions that it stands for."""

import pickle

import numpy as np
import pytest
import torch
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from nnunetv2.preprocessing.resampling.resample_torch import resample_torch_fornnunet

from nnunetv2_mamba.inference.resizing import SeparableResampler
from nnunetv2_mamba.ops.resample import separable
from tests.tiny import DEVICE
from tests.workspace import STORED_DIRECTORY, TRAINERS, load_predictor, requires_nnunet_2_9

FUNCTIONS = {
    "cubic": (resample_data_or_seg_to_shape, {"order": 3}),
    "linear": (resample_data_or_seg_to_shape, {"order": 1}),
    "torch": (resample_torch_fornnunet, {"num_threads": 1}),
    "no matrix form": (resample_data_or_seg_to_shape, {"order": 3, "order_z": 1}),
}


@pytest.mark.parametrize("thick_axis", [None, 0, 1, 2])
@pytest.mark.parametrize(("function", "options"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_random_shapes_give_nnunets_values(function, options, thick_axis, monkeypatch):
    monkeypatch.setattr(separable, "BLOCK_SIZE", 5)
    monkeypatch.setattr(separable, "CPU_SLAB_ELEMENTS", 1)
    rng, options = np.random.default_rng(thick_axis or 0), options | {"force_separate_z": None}
    resampler = pickle.loads(pickle.dumps(SeparableResampler(function, **options)))  # as for nnU-Net's workers
    spacings = [[5 if axis == thick_axis else 1 for axis in range(3)], [1, 1, 1]]
    # Exact ratios put nearest neighbours on ties, and single planes are edge cases.
    shapes = [
        ((6, 10, 20), (9, 15, 10)),
        ((1, 9, 7), (1, 4, 12)),
        ((4, 1, 5), (1, 3, 5)),
        *rng.integers(2, 24, (4, 2, 3)),
    ]
    for old_shape, new_shape in shapes:
        data = rng.normal(size=(2, *old_shape)).astype(np.float32)
        expected = function(data, new_shape, *spacings, **options)
        np.testing.assert_allclose(resampler(data, new_shape, *spacings), expected, atol=2e-5)
        slabs = resampler.iterate_slabs(torch.from_numpy(data), new_shape, spacings, torch.device(DEVICE))
        for planes, slab in slabs:
            np.testing.assert_allclose(slab.cpu(), expected[:, planes], atol=2e-5)


@requires_nnunet_2_9
def test_nnunets_predictors_use_it_for_our_models():
    from nnunetv2.inference.predict_streaming import separate_z_rule

    configuration = load_predictor(STORED_DIRECTORY / "format_1" / TRAINERS[0]).configuration_manager
    configuration = pickle.loads(pickle.dumps(configuration))
    assert (
        type(configuration.resampling_fn_data) is type(configuration.resampling_fn_probabilities) is SeparableResampler
    )
    assert separate_z_rule(configuration.resampling_fn_probabilities) == (True, "scipy")


def test_a_very_long_axis_builds_no_matrix():
    data, arguments = np.random.rand(1, 1, 2, 200_000).astype(np.float32), ((1, 2, 150_000), (1, 1, 1), (1, 1, 1))
    actual = SeparableResampler(resample_data_or_seg_to_shape, order=1)(data, *arguments)
    np.testing.assert_array_equal(actual, resample_data_or_seg_to_shape(data, *arguments, order=1))


def test_half_precision_logits_are_rounded_as_by_nnunet():
    logits, arguments = torch.randn(3, 9, 12, 14).half(), ((13, 17, 25), (1, 1, 1), (1, 1, 1))
    actual = SeparableResampler(resample_data_or_seg_to_shape, order=1)(logits, *arguments)
    expected = resample_data_or_seg_to_shape(logits, *arguments, order=1)
    assert actual.dtype == torch.half and np.mean(actual.numpy() == expected) > 0.99
