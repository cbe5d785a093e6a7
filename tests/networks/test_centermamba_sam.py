import pytest
import safetensors.torch
import torch

from nnunetv2_mamba.layers.sam_encoders import HieraEncoder, fetch_encoder_config
from nnunetv2_mamba.networks import CenterMambaSAM, centermamba_sam
from nnunetv2_mamba.utils.errors import InputError
from tests.ops.reference import compute_relative_error
from tests.tiny import DEVICE, HIERA, build_centermamba, find_parameters_without_gradient, save_random_sam2


def build_pretrained_network(source):
    network = CenterMambaSAM(1, 2, fetch_encoder_config(source))
    network.encoder.backbone.load_pretrained(source)
    return network


@pytest.mark.parametrize("source", [None, pytest.param("facebook/sam2.1-hiera-tiny", marks=pytest.mark.hub)])
def test_the_adapted_hiera_starts_as_the_published_one(source, tmp_path):
    from transformers import Sam2Model

    save_random_sam2(tmp_path)
    source = source or str(tmp_path)
    published, encoder = (
        Sam2Model.from_pretrained(source).vision_encoder.backbone,
        build_pretrained_network(source).encoder,
    )
    for size in [
        (32, 32),
        (128, 96),
        (224, 224),
        (256, 288),
    ]:  # less than a window, whole windows, and several
        slices, to_color = torch.randn(2, 2, *size), torch.nn.Linear(2, 3)
        with torch.no_grad():
            pairs = zip(
                encoder(slices, to_color),
                published(to_color(slices.movedim(1, -1)).movedim(-1, 1)).intermediate_hidden_states,
                strict=True,
            )
        assert max(compute_relative_error(*pair) for pair in pairs) < 1e-4


@pytest.mark.parametrize("config", [{}, HIERA, HIERA | {"num_query_pool_stages": 2, "hidden_act": "relu"}])
def test_hieras_weights_have_transformers_names_shapes_and_order(config):
    """The optimiser's state in a checkpoint is matched by order."""
    from transformers import Sam2HieraDetConfig, Sam2HieraDetModel

    with torch.device("meta"):
        models = HieraEncoder(config).model, Sam2HieraDetModel(Sam2HieraDetConfig.from_dict(config))
    actual, expected = ([(name, weight.shape) for name, weight in model.named_parameters()] for model in models)
    assert actual == expected
    for block, expected_block in zip(*(model.blocks for model in models), strict=True):
        assert block.window_size == expected_block.window_size
        assert list(block.query_stride or ()) == list(expected_block.query_stride or ())
        torch.testing.assert_close(block.activation(values := torch.randn(9)), expected_block.mlp.activation(values))


@pytest.mark.hub
def test_the_adapted_vit_starts_as_the_published_one_and_takes_small_slices():
    from transformers import SamModel

    source = "facebook/sam-vit-base"
    published, network = SamModel.from_pretrained(source).vision_encoder, build_pretrained_network(source)
    published.neck = torch.nn.Identity()
    native = torch.randn(1, 1, 1024, 1024)  # the only size that transformers accepts
    with torch.no_grad():
        expected = published(native.expand(-1, 3, -1, -1)).last_hidden_state
        assert compute_relative_error(network.encoder(native, network.to_colour)[-1], expected) < 1e-4
        assert network(torch.randn(1, 1, 2, 50, 70)).shape == (1, 2, 2, 50, 70)


@pytest.mark.parametrize("source", [None, pytest.param("facebook/sam2.1-hiera-tiny", marks=pytest.mark.hub)])
def test_a_slice_of_padding_gives_ordinary_gradients(source, tmp_path):
    save_random_sam2(tmp_path)
    network, image = build_pretrained_network(source or str(tmp_path)), torch.randn(1, 1, 2, 64, 64)
    image[:, :, 0] = 0
    network(image).sigmoid().mean().backward()
    assert max(weight.grad.abs().max() for weight in network.parameters() if weight.requires_grad) < 10


def test_missing_weights_say_how_to_supply_a_directory(tmp_path):
    with pytest.raises(InputError, match=r"model\.safetensors into a directory"):
        fetch_encoder_config(str(tmp_path / "absent"))
    save_random_sam2(tmp_path)
    file = tmp_path / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    safetensors.torch.save_file({key: weights[key] for key in weights if "blocks.1.attn.qkv.weight" not in key}, file)
    with pytest.raises(InputError, match=r"lacks 1 encoder weights, such as blocks\.1\.attn\.qkv\.weight"):
        build_pretrained_network(str(tmp_path))
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="Cannot load the backbone"):
        build_pretrained_network(str(tmp_path))
    file.unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")  # a pickle could run code
    with pytest.raises(InputError, match="Cannot load the backbone"):
        build_pretrained_network(str(tmp_path))


def test_a_model_that_is_no_sam_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="'bert' model"):
        fetch_encoder_config(str(tmp_path))


def test_the_backbone_stays_in_eval_mode():
    assert not any(module.training for module in build_centermamba().train().encoder.backbone.modules())


@pytest.mark.parametrize(
    "options", [{"slice_upscaling": 2}, {"slice_upscaling": 4}, {"slice_axis": 2}, {"slice_stride": 4}]
)
def test_other_slicings(options):
    network = build_centermamba(**options)
    output = network(torch.randn(1, 1, 35, 20, 4, device=DEVICE))
    assert output.shape == (1, 3, 35, 20, 4)
    output.square().mean().backward()
    assert [name for name in find_parameters_without_gradient(network) if "adapters" not in name] == []


@pytest.mark.parametrize(
    ("slice_stride", "sources"),
    [(2, [1, 1, 3, 3]), (2, [0, 0, 2]), (4, [2, 2, 2, 2, 6, 6, 6, 6]), (4, [1, 1, 1, 1, 5, 5]), (4, [0])],
)
def test_each_slice_gets_the_features_of_its_groups_encoded_slice(slice_stride, sources):
    strided, dense = (build_centermamba(prior_synthesis=False, slice_stride=each) for each in (slice_stride, 1))
    dense.load_state_dict(strided.state_dict())
    volume = torch.randn(2, 1, len(sources), 20, 24, device=DEVICE)
    stages = dense.encode_slices(volume[:, :, sources].movedim(2, 1).flatten(0, 1))
    assert compute_relative_error(strided(volume), dense.segment_encoded(volume, *stages)[0]) < 1e-3


@pytest.mark.parametrize("prior_synthesis", [False, True])
def test_module_b_is_what_carries_context_between_slices_in_the_encoder(prior_synthesis):
    network, volume = (
        build_centermamba(prior_synthesis=prior_synthesis),
        torch.randn(1, 1, 5, 32, 32, device=DEVICE),
    )
    changed = volume.clone()
    changed[:, :, 1] += 1
    before, after = (
        network.compute_skips(each, network.encode_slices(each[0].movedim(1, 0)))[-1][:, :, 2]
        for each in (volume, changed)
    )
    assert torch.allclose(before, after, atol=1e-6) != prior_synthesis


def test_checkpointing_and_slice_groups_change_no_gradient(monkeypatch):
    network, image, gradients = build_centermamba(), torch.randn(2, 1, 3, 32, 32, device=DEVICE), []
    for stages, pixels in ((0, 2**20), (4, 2048)):
        network.zero_grad()
        network.encoder.recomputed_stages = stages
        monkeypatch.setattr(centermamba_sam, "CPU_GROUP_PIXELS", pixels)
        network(image).square().mean().backward()
        gradients.append(network.to_colour.weight.grad)
    assert compute_relative_error(*gradients) < 1e-3
