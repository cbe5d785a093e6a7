"""`BatchedPredictor` against nnU-Net's predictor, with the same network and weights."""

import logging

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from benchmarks.tiles import initialize_predictor
from nnunetv2_mamba.inference.tiling import BatchedPredictor
from nnunetv2_mamba.utils.errors import InputError
from tests.ops.reference import compute_relative_error
from tests.tiny import DEVICE, build_centermamba, build_prompt_mamba

TOLERANCE = 2e-3 if DEVICE == "cpu" else 3e-2  # a GPU computes in float16, with kernels that depend on the batch size


def build_convolutional_network(axes):
    convolution = torch.nn.Conv3d if axes == 3 else torch.nn.Conv2d
    return torch.nn.Sequential(convolution(2, 4, 3, padding=1), torch.nn.ReLU(), convolution(4, 3, 3, padding=1))


def make_predictors(build, patch, mirror_axes, num_folds=1):
    """nnU-Net's and ours."""
    weights = [build().state_dict() for _ in range(num_folds)]
    return [
        initialize_predictor(predictor_class, build(), weights, patch, 3, mirror_axes, torch.device(DEVICE))
        for predictor_class in (nnUNetPredictor, BatchedPredictor)
    ]


def assert_same_logits(predictors, data):
    expected, actual = (predictor.predict_logits_from_preprocessed_data(data) for predictor in predictors)
    assert actual.dtype == expected.dtype and compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("batch_size", [1, 3, 16])
@pytest.mark.parametrize(
    ("patch", "mirror_axes"), [((4, 8, 6), (0, 1, 2)), ((4, 8, 6), (1,)), ((8, 6), (0, 1)), ((8, 6), None)]
)
def test_any_batch_size_gives_nnunets_logits(patch, mirror_axes, batch_size):
    predictors = make_predictors(lambda: build_convolutional_network(len(patch)), patch, mirror_axes, num_folds=2)
    predictors[1].batch_voxels = batch_size * torch.Size(patch).numel()
    for shape in ((7, 13, 6), (1, 5, 9)):  # the second is padded
        assert_same_logits(predictors, torch.randn(2, *shape))


@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
def test_batched_slices_give_nnunets_logits(build, caplog):
    predictors = make_predictors(lambda: build(axes=2), (32, 32), (0, 1))
    predictors[1].batch_voxels = 8 * 32 * 32
    assert_same_logits(predictors, torch.randn(1, 7, 32, 32))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]  # no fallback


@pytest.mark.parametrize(
    ("options", "mirror_axes", "shape", "batch_voxels"),
    [
        ({"slice_axis": 0}, (0, 1, 2), (7, 20, 24), 4 * 3 * 20 * 24),  # chunks of three slices
        ({"slice_axis": 1}, (1, 2), (20, 5, 30), 2**18),  # two columns
        ({"slice_axis": 2, "slice_upscaling": 2}, None, (20, 24, 9), 1),
        ({"slice_axis": 0, "slice_stride": 2}, (0, 2), (9, 20, 24), 2**18),
        ({"slice_axis": 1, "slice_stride": 4}, (1,), (20, 7, 24), 2**18),
    ],
)
def test_shared_slice_features_give_nnunets_logits(options, mirror_axes, shape, batch_voxels, caplog):
    patch = [20, 24]
    patch.insert(options["slice_axis"], 4)
    predictors = make_predictors(lambda: build_centermamba(channels=2, **options), patch, mirror_axes)
    predictors[1].batch_voxels = batch_voxels
    assert_same_logits(predictors, torch.randn(2, *shape))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_slice_features_outlive_neither_a_fold_nor_a_case():
    predictors = make_predictors(build_centermamba, (4, 32, 32), (0,), num_folds=2)
    for _ in range(2):
        assert_same_logits(predictors, torch.randn(1, 6, 32, 32))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU pads the chunks, and replays them without Python")
def test_each_slice_is_encoded_once_per_in_plane_mirror():
    predictor, slice_counts = make_predictors(build_centermamba, (4, 32, 32), (0, 1))[1], []
    predictor.network.encoder.register_forward_pre_hook(lambda _, inputs: slice_counts.append(len(inputs[0])))
    predictor.predict_logits_from_preprocessed_data(torch.randn(1, 9, 32, 32))
    assert sum(slice_counts) == 9 * 2  # nnU-Net's predictor encodes 4 tiles x 4 slices x 4 copies


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
def test_later_cases_of_any_size_run_no_python_in_the_network(build, monkeypatch):
    predictors = make_predictors(build, (4, 32, 32), (0, 1, 2), num_folds=2)
    assert_same_logits(predictors, torch.randn(1, 10, 32, 32))
    for module in predictors[1].network.children():
        monkeypatch.setattr(module, "forward", None)
    assert_same_logits(predictors, torch.randn(1, 7, 40, 32))


def test_the_retry_after_a_lack_of_memory_gives_the_same_logits():
    predictors = make_predictors(lambda: build_convolutional_network(3), (4, 8, 6), (0, 1, 2))
    predictors[1].perform_everything_on_device, batch_sizes = True, []

    def fail_once(_, inputs):
        batch_sizes.append(len(inputs[0]))
        if len(batch_sizes) == 1:
            raise torch.OutOfMemoryError

    predictors[1].network.register_forward_pre_hook(fail_once)
    assert_same_logits(predictors, torch.randn(2, 7, 13, 6))
    assert batch_sizes[0] > 1 and set(batch_sizes[1:]) == {1}


def test_logits_that_overflow_are_rejected():
    predictor = make_predictors(lambda: build_convolutional_network(2), (8, 6), None)[1]
    with pytest.raises(InputError, match="exceed the range of float16"):
        predictor.predict_logits_from_preprocessed_data(torch.full((2, 1, 8, 6), 1e9))
