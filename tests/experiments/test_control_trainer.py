import pytest
import torch
from batchgeneratorsv2.transforms.utils.deep_supervision_downsampling import DownsampleSegForDSTransform

from nnunetv2_mamba.data.loader import PatchLoader
from nnunetv2_mamba.optim.muon import AdamWithMuon
from tests.workspace import load_predictor


@pytest.mark.parametrize("number", [1, pytest.param(2, marks=pytest.mark.full)], ids=["labels", "regions"])
def test_the_control_has_nnunets_network_and_loss_under_our_optimizer_and_loader(workspace, number):
    control = workspace.create_trainer("UNetControlTrainer", number=number)
    stock = workspace.create_trainer("nnUNetTrainer", number=number, entry={"batch_dice": True})
    control.run_training()
    stock.initialize()
    assert isinstance(control.optimizer, AdamWithMuon) and isinstance(control.dataloader_train, PatchLoader)
    stock.network.load_state_dict(control.network.state_dict())

    batch = next(control.get_dataloaders()[0])
    downsample = DownsampleSegForDSTransform(stock._get_deep_supervision_scales())
    samples = [downsample(segmentation=target)["segmentation"] for target in batch["target"]]
    expected, actual = list(map(torch.stack, zip(*samples, strict=True))), control.build_loss_targets()(batch["target"])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    outputs = stock.network(batch["data"])
    torch.testing.assert_close(control.loss(outputs, actual), stock.loss(outputs, expected))
    assert type(load_predictor(control.output_folder_base).network) is type(stock.network)
