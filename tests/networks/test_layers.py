import itertools

import pytest
import torch
import torch.nn.functional as F

from nnunetv2_mamba.layers import onednn
from nnunetv2_mamba.layers.attention import ChannelAttention, WindowAttention
from nnunetv2_mamba.layers.boundary_filter import BoundaryFilter
from nnunetv2_mamba.layers.center_scan import SCAN_ORDERS, CenterScanAdapter
from nnunetv2_mamba.layers.forms import force_gpu_forms
from nnunetv2_mamba.layers.mamba import MambaMixer
from nnunetv2_mamba.layers.norms import GroupNorm
from nnunetv2_mamba.layers.prior_synthesis import StructuralPriorSynthesis
from tests.ops.reference import compute_relative_error
from tests.tiny import DEVICE


def find_influencing_tokens(output, source):
    """Which entries of `source`, channels aside, reach `output`."""
    return torch.autograd.grad((output * torch.randn_like(output)).sum(), source)[0].abs().sum(-1) > 0


def build_transformers_mixer(weights):
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    mixer = MambaMixer(MambaConfig(hidden_size=24, state_size=16, num_hidden_layers=1), 0)
    mixer.load_state_dict(weights)  # strict: the names and shapes are Mamba's
    return mixer.eval()


def test_mixer_matches_transformers():
    actual, tokens = MambaMixer(24), torch.randn(2, 37, 24)
    reference = build_transformers_mixer(actual.state_dict())
    outputs = actual.to(DEVICE)(tokens.to(DEVICE)), reference(tokens)
    assert compute_relative_error(*outputs) < 1e-4
    for output in outputs:
        output.square().sum().backward()
    for name, parameter in actual.named_parameters():
        assert compute_relative_error(parameter.grad, reference.get_parameter(name).grad) < 1e-4, name


def test_the_second_direction_is_a_mixer_on_the_flipped_sequence():
    actual, tokens = MambaMixer(24, bidirectional=True), torch.randn(2, 21, 24)
    weights = actual.state_dict()
    forward = {name: weight for name, weight in weights.items() if "_b" not in name}
    backward = forward | {name.replace("_b", ""): weight for name, weight in weights.items() if "_b" in name}
    expected = (
        build_transformers_mixer(forward)(tokens) + build_transformers_mixer(backward)(tokens.flip(1)).flip(1)
    ) / 2
    assert compute_relative_error(actual.to(DEVICE)(tokens.to(DEVICE)), expected) < 1e-4


def test_mixer_outputs_may_pass_the_range_of_float16():
    mixer, tokens = MambaMixer(16).to(DEVICE), 150 * torch.randn(1, 1, 16, device=DEVICE).expand(1, 4096, 16)
    expected = mixer(tokens)
    assert expected.abs().max() > 1e6
    with torch.autocast(DEVICE, torch.float16):
        assert compute_relative_error(mixer(tokens), expected) < 0.05


@pytest.mark.parametrize("shape", [(2, 12, 5, 6, 7), (1, 6, 9, 4), (2, 8, 1, 1)])
def test_the_gpu_form_of_group_norm_equals_torchs(shape):
    layer, features = GroupNorm(shape[1]), (5 + 3 * torch.randn(shape)).requires_grad_()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    upstream, results = torch.randn(shape), []
    with force_gpu_forms():
        actual = layer(features)
    for output in (actual, F.group_norm(features, layer.num_groups, layer.weight, layer.bias)):
        results.append([output, *torch.autograd.grad(output, [features, *layer.parameters()], upstream)])
    assert max(map(compute_relative_error, *results)) < 1e-5


def test_window_attention_sees_its_window_only():
    tokens = torch.randn(1, 8, 5, 8, requires_grad=True)
    expected = torch.zeros(1, 8, 5, dtype=torch.bool)
    expected[:, 4:, 3:] = True
    assert torch.equal(find_influencing_tokens(WindowAttention(8, (4, 4))(tokens)[0, 5, 4], tokens), expected)


@pytest.mark.parametrize("count", [30, 100])
def test_channel_attention_equals_its_plain_form(count):
    layer, tokens = ChannelAttention(64), torch.randn(2, count, 64)
    query, key, value = layer.qkv(tokens).view(2, count, 3, 2, 32).permute(2, 0, 3, 4, 1)
    weights = (F.normalize(query, dim=-1) @ F.normalize(key, dim=-1).mT).softmax(-1)
    assert compute_relative_error(layer(tokens), layer.projection((weights @ value).flatten(1, 2).mT)) < 1e-5


def test_boundary_filter_applies_a_kernel_of_its_own_to_each_voxel():
    layer, features = BoundaryFilter(8, (3, 3)), torch.randn(1, 8, 5, 6)
    layer.expand = torch.nn.ConstantPad3d((0, 0, 0, 0, 0, 4), 0)
    refined, boundary = layer(features)
    weight, around = boundary[0, 0, 2, 3].sigmoid(), layer.reduce(features)[0, :, 1:4, 2:5]
    kernel, bias = (torch.lerp(*part.chunk(2), weight) for part in (layer.experts.weight, layer.experts.bias))
    torch.testing.assert_close((refined - features)[0, :4, 2, 3], (kernel * around).sum((1, 2, 3)) + bias)


def test_the_default_order_ascends_in_equation_1():
    def compute_priority(position):
        row, column = position // 3 - 1, position % 3 - 1
        return 1 / (abs(complex(row, column)) + 1e-6) + (row == 0 or column == 0)

    order = SCAN_ORDERS["corner-axis-centre"]
    assert sorted(order) == list(range(9))
    assert all(compute_priority(first) <= compute_priority(second) for first, second in itertools.pairwise(order))


@pytest.mark.parametrize("shift", [0, 1, 2])
@pytest.mark.parametrize(("order", "seen"), [("corner-axis-centre", 9), ("raster", 5), ("centre-first", 1)])
def test_what_a_regions_centre_depends_on(order, seen, shift):
    adapter = CenterScanAdapter(6, 8, order, shift).to(DEVICE)
    tokens = torch.randn(2, 8, 7, 6, device=DEVICE, requires_grad=True)
    assert torch.equal(adapter(tokens), tokens)
    torch.nn.init.normal_(adapter.up.weight)
    centre = 4 - shift
    reached = find_influencing_tokens(adapter(tokens)[1, centre, centre], tokens)
    assert reached.sum() == reached[1, centre - 1 : centre + 2, centre - 1 : centre + 2].sum() == seen


@pytest.mark.parametrize(("index", "expected"), [(4, [2, 3, 4, 5, 6]), (0, [0, 1, 2])])
def test_a_slices_prior_depends_on_its_neighbours_in_the_same_scan(index, expected):
    features = torch.randn(2, 8, 5, 16, requires_grad=True)
    reached = find_influencing_tokens(
        StructuralPriorSynthesis(16, 4, reach=2).compute_prior(features)[1, index], features
    ).any(-1)
    assert reached.nonzero().tolist() == [[1, each] for each in expected]


def test_the_onednn_shortcuts_change_no_result():
    layer, tokens = torch.nn.Linear(12, 20).requires_grad_(False), torch.randn(3, 400, 12, requires_grad=True)
    convolution, volume = (
        onednn.Conv3d(2, 4, 3, (1, 2, 2), 2, 2),
        torch.randn(1, 2, 5, 9, 8, requires_grad=True),
    )
    for source, actual, plain in (
        (tokens, onednn.apply_frozen_linear(layer, tokens), layer(tokens)),
        (volume, convolution(volume), torch.nn.Conv3d.forward(convolution, volume)),
    ):
        assert compute_relative_error(actual, plain) < 1e-5
        assert (
            compute_relative_error(*(torch.autograd.grad(each.square().sum(), source)[0] for each in (actual, plain)))
            < 1e-5
        )
