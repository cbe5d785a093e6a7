import torch

from nnunetv2_mamba.networks import PromptMambaAF
from tests.tiny import DEVICE, build_prompt_mamba


def test_the_default_size_is_the_papers():
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in PromptMambaAF(1, 3).parameters())
    assert abs(parameters / 27.6e6 - 1) < 0.1


def test_a_supplied_prompt_changes_the_output_and_is_thresholded():
    network = build_prompt_mamba(2, prompt="supplied", prompt_channels=[1], image_channels=[0]).eval()
    image, mask = torch.randn(1, 1, 16, 32, 32, device=DEVICE), torch.zeros(1, 1, 16, 32, 32, device=DEVICE)
    empty = network(torch.cat([image, mask], 1))
    mask[..., 8:24, 8:24] = 1
    prompted = network(torch.cat([image, mask], 1))
    assert (prompted - empty).abs().max() > 1e-3
    assert torch.equal(network(torch.cat([image, mask + 0.4 * torch.rand_like(mask) - 0.2], 1)), prompted)


def test_the_self_prompt_changes_the_output():
    network, image = build_prompt_mamba().eval(), torch.randn(1, 1, 16, 32, 32, device=DEVICE)
    outputs = []
    for logit in (-20, 20):
        torch.nn.init.constant_(network.organ_head[-1].bias, logit)
        outputs.append(network(image))
    assert (outputs[0] - outputs[1]).abs().max() > 1e-3


def test_a_random_prompt_varies_in_training_only():
    network, image = build_prompt_mamba(prompt="random"), torch.randn(1, 1, 32, 64, 64, device=DEVICE)
    assert not torch.equal(network(image), network(image))
    network.eval()
    assert torch.equal(network(image), network(image))


def test_recomputing_changes_no_gradient():
    network, image, gradients = build_prompt_mamba(axes=2), torch.randn(2, 1, 40, 56, device=DEVICE), []
    for network.recomputed_stages in (0, 4):
        gradients += torch.autograd.grad(network(image).square().mean(), network.stem.full[0].weight)
    torch.testing.assert_close(*gradients)


def test_the_normalized_mamba_branch_keeps_its_scale_when_its_projections_grow():
    def measure_growth(mamba_norm):
        mixer = build_prompt_mamba(mamba_norm=mamba_norm).stages[0][0].global_mixer
        tokens = torch.randn(2, 200, mixer.in_proj.in_features, device=DEVICE)
        initial_norm = mixer(tokens).norm()
        for projection in (mixer.in_proj, mixer.x_proj, mixer.x_proj_b):
            projection.weight.data *= 10
        return mixer(tokens).norm() / initial_norm

    assert measure_growth(mamba_norm=False) > 1000
    assert 0.5 < measure_growth(mamba_norm=True) < 2
