"""The recurrence step by step, and inputs for it."""

import torch
import torch.nn.functional as F


def run_reference_scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, reverse=False):
    delta = delta if delta_bias is None else delta + delta_bias
    delta = F.softplus(delta) if delta_softplus else delta
    state, outputs = 0, []
    steps = list(zip(u.unbind(1), delta.unbind(1), B.unbind(1), C.unbind(1), strict=True))
    for u_t, delta_t, B_t, C_t in reversed(steps) if reverse else steps:
        state = torch.exp(delta_t[..., None] * A) * state + (delta_t * u_t)[..., None] * B_t[:, None]
        outputs.append((state * C_t[:, None]).sum(-1))
    y = torch.stack(outputs[::-1] if reverse else outputs, 1)
    y = y if D is None else y + D * u
    return y if z is None else y * F.silu(z)


def make_random_inputs(batch, length, channels, state, dtype=torch.float32, device="cpu", plain=False):
    """`plain` leaves out everything optional. Step sizes span fast and slow decay."""

    def make_sequence(width):
        return torch.randn(batch, length, width).to(device, dtype)

    inputs = {"u": make_sequence(channels), "A": -torch.randn(channels, state).exp().to(device)}
    inputs |= {"B": make_sequence(state), "C": make_sequence(state)}
    if plain:
        return inputs | {"delta": make_sequence(channels).abs() * 0.1}
    return inputs | {
        "delta": make_sequence(channels),
        "z": make_sequence(channels),
        "D": torch.randn(channels).to(device),
        "delta_bias": torch.linspace(-7, 1, channels).to(device),
    }


def compute_output_and_gradients(function, inputs, upstream, **options):
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output = function(**leaves, **options)
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def compute_relative_error(actual, expected):
    expected = expected.detach().double().cpu()
    return float((actual.detach().double().cpu() - expected).abs().max() / expected.abs().max().clamp_min(1e-30))
