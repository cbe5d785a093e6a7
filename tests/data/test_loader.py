import numpy as np
import pytest
import torch

from nnunetv2_mamba.data import spatial
from nnunetv2_mamba.data.cases import CaseStore
from nnunetv2_mamba.data.loader import Augmentation, PatchLoader
from nnunetv2_mamba.data.spatial import SpatialAugmentation
from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.data.verification import check_pipeline
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.ops.resample import resample_patch, torch_backend
from nnunetv2_mamba.utils.devices import forbid_synchronization
from tests.tiny import DEVICE

SHAPE = (10, 40, 40)
CASE_BYTES = np.prod(SHAPE) * (2 * 4 + 2)
SPATIAL = SpatialAugmentation((-0.5, 0.5), elastic_probability=0.5)


def make_case():
    """An image, a prompt with the ringing of cubic resampling, and an asymmetric organ within a normalisation mask."""
    labels = np.full((1, *SHAPE), -1, np.int8)
    labels[:, :, 4:, 2:] = 0
    labels[:, 1:6, 8:26, 12:34] = 1
    prompt = (labels == 1) + np.random.uniform(-0.1, 0.1, labels.shape)
    return np.concatenate([np.random.normal(3, 1, labels.shape), prompt]).astype(np.float32), labels, None


def make_loader(cases, augmentation, device=DEVICE, **store_options):
    store = CaseStore(cases.get, list(cases), torch.device(device), **store_options)
    locations = [(case, (1, 2 - 5 * index, 4)) for index, case in enumerate(cases)]
    return PatchLoader(store, lambda: locations, (8, 32, 32), [0, 1], augmentation=augmentation)


@pytest.mark.parametrize("num_threads", [0, 2])
def test_the_cache_keeps_to_its_budget_and_changes_no_batch(num_threads):
    cases, batches = {name: make_case() for name in "abc"}, []
    for num_cached in (0, 1, 3):
        np.random.seed(1)
        torch.manual_seed(1)
        augmentation = Augmentation(SPATIAL, (0, 1, 2), masked_channels=[0], prompt_channel=1)
        loader = make_loader(cases, augmentation, cache_bytes=(num_cached + 0.9) * CASE_BYTES, num_threads=num_threads)
        assert len(loader.store.cache) == num_cached
        batches.append([(batch["data"], batch["target"]) for batch in (next(loader) for _ in range(8))])
        loader.store.close()
    torch.testing.assert_close(batches[1:], [batches[0]] * 2, atol=0, rtol=0)  # so no transform modified the cache


def test_a_read_error_reaches_the_caller():
    cases = {"a": make_case()}
    loader = make_loader(cases, None, num_threads=1)
    del cases["a"]
    with pytest.raises(TypeError):
        next(loader)


def test_a_prompt_gets_spatial_augmentation_only_and_is_sometimes_degraded():
    loader, outcomes = make_loader({"a": make_case()}, Augmentation(SPATIAL, (0, 1, 2), prompt_channel=1)), []
    for _ in range(100):
        batch = next(loader)
        prompt, organ = batch["data"][0, 1], batch["target"][0, 0]
        assert set(prompt.unique().tolist()) <= {0, 1}
        is_aligned = (prompt != organ).sum() < 0.03 * organ.sum()
        outcomes.append("aligned" if is_aligned else "moved" if prompt.any() else "empty")
    assert [outcomes.count(each) for each in ("aligned", "moved", "empty")] == pytest.approx([50, 30, 20], abs=14)


def test_mirroring_is_uniform_and_masked_channels_stay_zero_outside_the_mask():
    case = make_case()
    loader = make_loader(
        {"a": case}, Augmentation(SpatialAugmentation((0, 0), False, 0, 0, 0), (0, 2), masked_channels=[0])
    )
    labels = torch.from_numpy(case[1][:, 1:9, 2:34, 4:36]).to(DEVICE)
    counts = dict.fromkeys([(), (1,), (3,), (1, 3)], 0)
    for _ in range(120):
        batch = next(loader)
        (axes,) = [axes for axes in counts if torch.equal(batch["target"][0] == 1, labels.flip(axes) == 1)]
        counts[axes] += 1
        assert torch.equal(batch["data"][0, :1] == 0, labels.flip(axes) < 0) and batch["data"][0, 1].all()
    assert min(counts.values()) > 15


@pytest.mark.parametrize("cache_bytes", [0, 1e9])
def test_batches_and_loss_targets_need_no_synchronization(cache_bytes):
    device = "cuda" if DEVICE == "cuda" else "meta"  # meta tensors have no values that the host could read
    augmentation = Augmentation(SPATIAL, (0, 1, 2), masked_channels=[0], prompt_channel=1)
    loader = make_loader({"a": make_case()}, augmentation, device, cache_bytes=cache_bytes)
    make_targets = LossTargets(LabelScheme(2), (3, 1, 1))
    make_targets(next(loader)["target"])  # a kernel is verified on first use
    with forbid_synchronization():
        batches = [next(loader) for _ in range(60)]
        distances = make_targets(batches[0]["target"])[1]
    assert batches[-1]["data"].shape == (1, 2, 8, 32, 32) and distances.device.type == device


def test_the_first_use_check_accepts_the_gpu_back_end_and_rejects_a_faulty_one(monkeypatch):
    def resample_mirrored(image, labels, grid, label_values):
        return resample_patch(image, labels, -grid, label_values)

    backends = iter([torch_backend.resample_patch, resample_patch] * 2 + [resample_mirrored, resample_patch])
    monkeypatch.setattr(spatial, "resample_patch", lambda *arguments: next(backends)(*arguments))
    check_pipeline(torch.device(DEVICE))
    with pytest.raises(ArithmeticError, match="the image differs"):
        check_pipeline(torch.device(DEVICE))
