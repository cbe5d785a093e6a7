"""What nnU-Net expects of any network, checked on both."""

import pytest
import torch

from nnunetv2_mamba.layers.forms import ALL_FORMS, force_gpu_forms
from nnunetv2_mamba.utils.errors import InputError
from tests.ops.reference import compute_relative_error
from tests.tiny import DEVICE, build_centermamba, build_prompt_mamba, find_parameters_without_gradient

pytestmark = pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])


def make_scans(*shape):
    return torch.randn(shape, device=DEVICE)


@pytest.mark.parametrize("deep_supervision", [False, True])
@pytest.mark.parametrize(("channels", "patch"), [(1, (40, 64)), (4, (37, 51)), (4, (5, 72, 40)), (1, (17, 35, 43))])
def test_shapes_and_gradients(build, channels, patch, deep_supervision):
    network = build(channels, axes=len(patch), deep_supervision=deep_supervision)
    output = network(make_scans(2, channels, *patch))
    assert isinstance(output, list) == deep_supervision
    outputs = output if deep_supervision else [output]
    assert outputs[0].shape == (2, 3, *patch)
    sum((each * torch.randn_like(each)).mean() for each in outputs).backward()
    assert find_parameters_without_gradient(network) == []


def test_deep_supervision_leaves_the_prediction_alone(build):
    network, image = build(deep_supervision=True).eval(), make_scans(1, 1, 8, 32, 32)
    supervised = network(image)
    network.decoder.deep_supervision = False
    assert len(supervised) > 1
    torch.testing.assert_close(network(image), supervised[0])


def test_a_patch_smaller_than_the_strides(build):
    assert build()(make_scans(1, 1, 1, 3, 2)).shape == (1, 3, 1, 3, 2)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("patch", [(40, 48), (6, 40, 32)])
def test_no_patient_leaks_into_another(build, patch, training):
    network = build(axes=len(patch)).train(training)
    patient, other = make_scans(1, 1, *patch), 5 * make_scans(1, 1, *patch) + 2
    with torch.no_grad():
        alone = network(patient)
        network(other)
        assert torch.equal(network(patient), alone)
        assert compute_relative_error(network(torch.cat([other, patient, -other]))[1:2], alone) < 1e-4


def test_swapped_weights_take_effect_at_once(build):
    first, second, image = build().eval(), build().eval(), make_scans(1, 1, 4, 32, 32)
    with torch.inference_mode():
        before = first(image)
    first.load_state_dict(second.state_dict())
    with torch.inference_mode():
        assert torch.equal(first(image), second(image))
        assert not torch.allclose(first(image), before)


@pytest.mark.parametrize(
    ("backend", "patch", "forms"),
    [
        ("aot_eager", (8, 40, 33), ALL_FORMS),
        pytest.param("inductor", (5, 40, 33), (), marks=pytest.mark.full),
        pytest.param("aot_eager", (40, 33), ALL_FORMS, marks=pytest.mark.full),
    ],
)
def test_compiles_as_one_graph(build, backend, patch, forms):
    torch.compiler.reset()
    network, image = build(axes=len(patch), deep_supervision=True), make_scans(2, 1, *patch)
    results = []
    for run in (network, torch.compile(network, fullgraph=True, backend=backend)):
        network.zero_grad()
        with force_gpu_forms(forms):
            outputs = run(image)
        sum(output.square().mean() for output in outputs).backward()
        gradients = [parameter.grad.flatten() for parameter in network.parameters() if parameter.requires_grad]
        results.append((outputs[0], torch.cat(gradients)))
    assert max(map(compute_relative_error, *results)) < 1e-2


def test_prediction_compiles_as_one_graph_and_still_rejects_nan(build):
    torch.compiler.reset()
    network, image = build(axes=2).eval().cpu(), torch.randn(1, 1, 32, 32)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    with torch.inference_mode():
        assert compute_relative_error(compiled(image), network(image)) < 1e-4
        with pytest.raises(RuntimeError, match="NaN or infinite"):
            compiled(image * torch.nan)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("content", ["noise", "large", "zero", "constant"])
def test_half_precision_stays_finite_and_near(build, dtype, tolerance, content):
    network, noise = build(deep_supervision=True), make_scans(2, 1, 6, 32, 40)
    image = {"noise": noise, "large": 1000 * noise, "zero": 0 * noise, "constant": 0 * noise + 3}[content]
    exact = network(image)
    with torch.autocast(DEVICE, dtype):
        outputs = network(image)
    for output, expected in zip(outputs, exact, strict=True):
        assert (output - expected).norm() / expected.norm() < tolerance
    sum(output.float().sigmoid().mean() for output in outputs).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_voxel_is_rejected(build, value):
    image = make_scans(1, 1, 4, 32, 32)
    image[0, 0, 1, 2, 3] = value
    with pytest.raises(InputError, match="NaN or infinite voxels"):
        build().eval()(image)


def test_a_wrong_number_of_channels_lists_the_right_ones(build):
    with pytest.raises(InputError, match=r"has 1 channel.* expects 2\.\n  0000: T1\n  0001: FLAIR"):
        build(2, channel_names=["T1", "FLAIR"])(make_scans(1, 1, 4, 32, 32))


def test_a_later_format_is_rejected(build):
    with pytest.raises(InputError, match="format 99"):
        build(format_version=99)


def test_only_the_seg_layers_depend_on_the_labels(build):
    few, many = build(classes=2).state_dict(), build(classes=5).state_dict()
    changed = {key for key in few if few[key].shape != many[key].shape}
    assert changed == {key for key in few if ".seg_layers." in key}


def test_another_scan_back_end_predicts_the_same(build, monkeypatch):
    from nnunetv2_mamba.ops.selective_scan import operator as scan
    from nnunetv2_mamba.ops.selective_scan import torch_backend

    network, image = build().eval(), make_scans(1, 1, 8, 40, 40)
    expected = network(image)
    monkeypatch.setattr(scan, "select_backend", lambda *_: torch_backend)
    assert compute_relative_error(network(image), expected) < 1e-4
