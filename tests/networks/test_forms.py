"""The GPU form of each layer computes what its plain form does."""

import pytest
import torch

from nnunetv2_mamba.layers import attention, forms, grids
from nnunetv2_mamba.layers.forms import ALL_FORMS, force_gpu_forms
from tests.ops.reference import compute_relative_error
from tests.tiny import DEVICE, build_centermamba, build_prompt_mamba


def compute_output_and_gradients(network, image, names):
    network.zero_grad()
    with force_gpu_forms(names):
        outputs = network(image)
    sum(output.sin().mean() for output in outputs).backward()
    gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad]
    return torch.cat([output.flatten() for output in outputs]), torch.cat(gradients)


@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
@pytest.mark.parametrize(("channels", "patch"), [(1, (8, 32, 40)), (1, (5, 35, 43)), (1, (40, 64)), (3, (37, 51))])
def test_gpu_forms_change_no_output_or_gradient(build, channels, patch, monkeypatch):
    monkeypatch.setattr(attention, "GRAM_CHUNK_LENGTH", 48)  # several chunks, the last one padded
    network = build(channels, axes=len(patch), deep_supervision=True)
    image = torch.randn(2, channels, *patch, device=DEVICE)
    actual, expected = (compute_output_and_gradients(network, image, names) for names in (ALL_FORMS, ()))
    assert not torch.equal(actual[0], expected[0])
    assert compute_relative_error(actual[0], expected[0]) < 1e-4
    assert compute_relative_error(actual[1], expected[1]) < 5e-3  # rounding can flip a leaky ReLU


@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_gpu_forms_under_autocast(build, dtype, tolerance):
    network, image = build(), torch.randn(2, 1, 6, 32, 40, device=DEVICE)
    expected = network(image)
    network.cast_frozen_weights(torch.bfloat16)
    with force_gpu_forms(), torch.autocast(DEVICE, dtype):
        actual = network(image)
    assert (actual - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_faulty_gpu_form_is_disabled_with_a_reason(is_faulty, monkeypatch, caplog):
    monkeypatch.setattr(forms, "_forced_forms", None)  # restored after the test
    resize_axis = grids._resize_axis
    monkeypatch.setattr(grids, "_resize_axis", lambda *arguments: resize_axis(*arguments) + 5 * is_faulty)
    network = build_centermamba()
    network.verify_gpu_forms(torch.randn(2, 1, 4, 32, 32, device=DEVICE))
    assert forms._forced_forms == (frozenset() if is_faulty else None) and network.training
    assert ("Not using the GPU forms" in caplog.text) == is_faulty
