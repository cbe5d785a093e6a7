"""Converted operators and networks against PyTorch."""

import pytest
import torch
from torch import nn

from benchmarks import onnx_export
from benchmarks.cases import NETWORKS, OWN_NETWORKS
from benchmarks.plans import PLANS, Plan
from nnunetv2_mamba.inference.export import graph
from nnunetv2_mamba.inference.export.quantization import quantize_model
from nnunetv2_mamba.inference.export.runtime import compute_reference_logits, make_test_patches
from nnunetv2_mamba.inference.export.translations import TRANSLATIONS
from nnunetv2_mamba.layers.grids import to_channels_last
from nnunetv2_mamba.layers.norms import GroupNorm
from nnunetv2_mamba.networks import CenterMambaSAM
from nnunetv2_mamba.ops import selective_scan
from nnunetv2_mamba.utils.errors import InputError
from tests.inference.export.helpers import assert_standard_operators, list_nodes, run_model
from tests.ops.reference import compute_relative_error, make_random_inputs, run_reference_scan
from tests.test_benchmarks import read_table_rows
from tests.tiny import build_centermamba, build_prompt_mamba, randomize_adapter_weights

VIT = {
    "model_type": "sam_vision_model",
    "hidden_size": 8,
    "mlp_dim": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "global_attn_indexes": [1, 3],
    "initializer_range": 0.3,
}


class ScanModule(nn.Module):
    def __init__(self, names, options):
        super().__init__()
        self.names, self.options = names, options

    def forward(self, *tensors):
        return selective_scan(**dict(zip(self.names, tensors, strict=True)), **self.options)


def convert_module(module, *inputs):
    return torch.onnx.export(module.eval(), inputs, custom_translation_table=TRANSLATIONS, verbose=False).model_proto


def convert_scan(inputs, **options):
    return convert_module(ScanModule(list(inputs), options), *inputs.values())


def assert_same_logits(model, network, patch_size):
    image = torch.randn(1, network.input_channels, *patch_size)
    with torch.no_grad():
        torch.testing.assert_close(run_model(model, image), network(image), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "reverse", "plain"),
    [
        pytest.param((2, 1001, 12, 5), False, False, id="padded segments", marks=pytest.mark.full),
        pytest.param((1, 700, 24, 16), True, False, id="padded segments in reverse"),
        pytest.param((131, 9, 64, 16), True, True, id="padded groups"),
        pytest.param((1, 1, 3, 1), False, True, id="one step", marks=pytest.mark.full),
    ],
)
def test_the_scan_equals_the_recurrence(shape, reverse, plain):
    inputs, options = make_random_inputs(*shape, plain=plain), {"reverse": reverse, "delta_softplus": not plain}
    expected = run_reference_scan(**{name: tensor.double() for name, tensor in inputs.items()}, **options)
    assert compute_relative_error(run_model(convert_scan(inputs, **options), *inputs.values()), expected) < 1e-5


def test_the_scans_graph_does_not_grow_with_the_length():
    short, long = (convert_scan(make_random_inputs(1, length, 8, 4)) for length in (32**2, 128**2))
    assert len(list_nodes(long.graph)) == len(list_nodes(short.graph))
    assert long.ByteSize() < 1.05 * short.ByteSize()


def test_both_sides_of_the_verification_normalize_a_nearly_constant_volume_accurately():
    norm, features = GroupNorm(8), torch.full((1, 8, 64, 64, 64), 3.3) + torch.randn(8, 1, 1, 1)
    features[..., 0] = 0
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    actual = run_model(convert_module(norm, features), features)
    reference = compute_reference_logits(norm, to_channels_last(features))
    expected = norm.double()(features.double())
    assert (actual - expected).abs().max() < 2e-5 and (reference - expected).abs().max() < 2e-5


def test_weights_past_the_file_formats_limit_are_rejected():
    with torch.device("meta"):
        network = CenterMambaSAM(1, 2, VIT | {"hidden_size": 1280, "mlp_dim": 5120, "num_hidden_layers": 32})
    with pytest.raises(InputError, match=r"take 25\d\d MB, and an ONNX file holds 2000 MB"):
        graph.convert_network(network, (8, 64, 64))


@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "patch_size", "options"),
    [
        (
            build_prompt_mamba,
            (9, 35, 43),
            {"channels": 3, "prompt": "supplied", "prompt_channels": [1, 2], "mamba_norm": True},
        ),
        (build_prompt_mamba, (37, 51), {"prompt": "random", "global_mixer": "attention"}),
        (build_centermamba, (37, 5, 43), {"channels": 2, "slice_axis": 1, "slice_upscaling": 2, "slice_stride": 2}),
        (build_centermamba, (40, 33), {"slice_upscaling": 4, "prior_synthesis": False, "memory_decoder": False}),
        (lambda axes: CenterMambaSAM(1, 2, VIT), (3, 64, 96), {}),
    ],
)
def test_a_variant_gives_the_same_logits(build, patch_size, options):
    network = build(axes=len(patch_size), **options).cpu()
    model = graph.convert_network(network, patch_size)
    assert_standard_operators(model)
    assert_same_logits(model, network, patch_size)


@pytest.mark.full
@pytest.mark.parametrize("plan", ["small-cube", "liver-2d"])
@pytest.mark.parametrize("name", OWN_NETWORKS)
def test_a_full_size_network_gives_the_same_logits_and_quantizes_to_a_third(name, plan):
    network, patch_size = NETWORKS[name](PLANS[plan])[0], PLANS[plan].patch
    randomize_adapter_weights(network)
    model = graph.convert_network(network, patch_size)
    assert_same_logits(model, network, patch_size)
    quantized, image = quantize_model(model), make_test_patches(1, patch_size)[:1]
    assert quantized.ByteSize() < model.ByteSize() / 3
    assert compute_relative_error(run_model(quantized, image), run_model(model, image)) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
def test_a_networks_file_does_not_grow_with_the_patch(build):
    network = build(axes=2).cpu()
    small, large = (graph.convert_network(network, (side, side)) for side in (512, 2048))
    assert len(list_nodes(large.graph)) < 1.1 * len(list_nodes(small.graph))
    assert large.ByteSize() < 1.1 * small.ByteSize()


@pytest.mark.full
def test_the_benchmark_prints_each_form(monkeypatch, capsys):
    monkeypatch.setitem(PLANS, "tiny", Plan((32, 32), 2, (1, 1), "11 22 22"))
    onnx_export.main(["--plans", "tiny", "--networks", OWN_NETWORKS[0], "--repeats", "1"])
    table = read_table_rows(capsys)
    assert [row[2] for row in table] == ["PyTorch", "ONNX float32", "ONNX int8"]
    assert float(table[1][4]) < 1e-3 and table[0][6] == "1.00x"
