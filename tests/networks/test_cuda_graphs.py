"""Prediction on a GPU replays a CUDA graph, which must give what an eager call would."""

import copy

import pytest
import torch

from tests.ops.reference import compute_relative_error
from tests.tiny import build_centermamba, build_prompt_mamba

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=[build_prompt_mamba, build_centermamba])
def network(request):
    return request.param().eval()


def assert_predicts_as_eager_mode(network, patch=(4, 32, 32), half=True):
    tiles = torch.randn(4, 1, 1, *patch, device="cuda")
    with torch.autocast("cuda", enabled=half):
        with torch.inference_mode():
            predictions = [network(tile) for tile in tiles]  # all kept, as nnU-Net keeps the unmirrored one
        with torch.no_grad():
            assert max(map(compute_relative_error, predictions, map(network, tiles))) < 1e-5


def test_later_tiles_run_no_python_in_the_network(network, monkeypatch):
    assert_predicts_as_eager_mode(network)
    monkeypatch.setattr(network.stem, "forward", None)
    with torch.inference_mode(), torch.autocast("cuda"):
        assert network(torch.randn(1, 1, 4, 32, 32, device="cuda")).isfinite().all()


@pytest.mark.parametrize("assign", [False, True])
def test_the_next_folds_weights_take_effect(network, assign):
    assert_predicts_as_eager_mode(network)
    weights = {name: each * 1.5 if each.is_floating_point() else each for name, each in network.state_dict().items()}
    network.load_state_dict(weights, assign=assign)
    assert_predicts_as_eager_mode(network)


def test_another_patch_precision_or_copy_is_captured_again(network):
    assert_predicts_as_eager_mode(network)
    assert_predicts_as_eager_mode(network, half=False)
    assert_predicts_as_eager_mode(network, (5, 32, 40), half=False)
    assert_predicts_as_eager_mode(copy.deepcopy(network), (5, 32, 40), half=False)


def test_a_hook_sees_every_tile(network):
    assert_predicts_as_eager_mode(network)
    calls = []
    network.stem.register_forward_hook(lambda *_: calls.append(torch.is_inference_mode_enabled()))
    assert_predicts_as_eager_mode(network)
    assert sum(calls) == 4
