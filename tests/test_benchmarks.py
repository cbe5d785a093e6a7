"""The benchmarks' own logic, on tiny shapes. Their figures are not tested."""

import pytest
import torch
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from benchmarks import cases, commands, epochs, networks, scan
from benchmarks.plans import PLANS, Plan
from nnunetv2_mamba.utils.memory import PeakMemoryTracker, count_resident_bytes
from tests.workspace import TRAINERS


def read_table_rows(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_the_plans_are_the_planners(plan):
    _, strides, kernels, patch, _ = get_pool_and_conv_props(plan.spacing, plan.patch, 4, 99)
    assert (list(map(list, strides)), list(map(list, kernels))) == (plan.strides, plan.kernels)
    assert tuple(patch) == plan.patch


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_training_needs_no_more_memory_than_nnunets(plan):
    def trace_peak_bytes(name):
        with torch.device("meta"):
            network, loss, make_targets = cases.NETWORKS[name](plan)
            network.decoder.deep_supervision = True
            images = torch.empty(plan.batch_size, 1, *plan.patch)
            with PeakMemoryTracker() as memory:
                loss(network(images), make_targets(images.short())).backward()
        return memory.peak + count_resident_bytes(network)

    assert max(trace_peak_bytes("Prompt-Mamba-AF"), trace_peak_bytes("CenterMamba-SAM")) <= trace_peak_bytes(
        networks.PEER
    )


def test_networks(monkeypatch, capsys):
    monkeypatch.setitem(PLANS, "tiny", Plan((4, 32, 32), 2, (4, 1, 1), "111 122 122", 2))
    networks.main(["--plans", "tiny", "--repeats", "1"])
    table = read_table_rows(capsys)
    assert [row[1] for row in table] == list(networks.NETWORKS)
    assert table[0][3::2] == ["1.0x", "1.0x", "100%"] and all(float(row[6]) > 0 for row in table)


def test_the_scans_implementations_compute_the_same_thing(capsys):
    u, delta, B, C = *torch.rand(2, 2, 20, 8), *torch.randn(2, 2, 20, 16)
    inputs = (u, delta, -torch.rand(8, 16), B, C, torch.rand(8))
    for peer in (scan.scan_with_pytorch_loop, scan.scan_with_mambapy):
        torch.testing.assert_close(peer(*inputs), scan.selective_scan(*inputs), atol=1e-4, rtol=1e-4)
    scan.main(["--shape", "2", "20", "8", "--repeats", "1"])
    assert [row[1] for row in read_table_rows(capsys)] == ["forward", "forward + backward"]


def test_the_gpu_implementations_of_the_scan_run(monkeypatch, capsys):
    on_gpu = scan.get_implementations(torch.device("cuda"))
    monkeypatch.setattr(scan, "get_implementations", lambda _: on_gpu)
    scan.main(["--shape", "1", "9", "8", "--repeats", "1", "--device", "cuda" if torch.cuda.is_available() else "cpu"])
    assert [float(row[-1]) > 0 for row in read_table_rows(capsys)] == [True, True]


def test_the_roofline_bound_is_the_slower_of_memory_and_exponentials():
    from benchmarks.roofline import Roofline  # needs Triton, which only Linux installs with torch

    shape = (2, 10, 8, 4)  # a step moves 32 floats forward and 56 backward, and takes 32 exponentials each way
    assert [Roofline(4, 1e9).get_seconds(*shape, both) for both in (False, True)] == [20 * 32, 20 * 88]
    assert [Roofline(1e9, 1).get_seconds(*shape, both) for both in (False, True)] == [20 * 32, 20 * 64]


@pytest.mark.full
def test_commands(workspace, capsys):
    workspace.write_plans()
    commands.main(["1", "--plans", "tiny", "--batches", "2", "-npp", "0", "-nps", "0"])
    names = [row[0] for row in read_table_rows(capsys) if "Trainer" in row[0] and row[0] != "Trainer"]
    assert names == ["nnUNetTrainer", *TRAINERS] * 2


@pytest.mark.full
def test_epochs(workspace, capsys):
    workspace.write_plans()
    trainers = [f"{name}:num_epochs=20" for name in TRAINERS]
    epochs.main(
        ["1", "--plans", "tiny", "--device", "cpu", "--parallel-start", "--cores", "2", "1", "--trainers", *trainers]
    )
    table = read_table_rows(capsys)
    assert [row[:2] for row in table] == [[name, cores] for name in trainers for cores in "21"]
    assert table[0][3] == "1.0x" and all(0 < float(row[2]) < float(row[5]) for row in table)
    assert not list(workspace.get_preprocessed_directory().glob("benchmark*"))
