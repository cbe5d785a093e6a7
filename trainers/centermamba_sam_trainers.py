"""CenterMamba-SAM's trainers. Checkpoints store these names, so they are permanent."""

from nnunetv2_mamba.planning.presets import load_preset
from nnunetv2_mamba.training import nnunet_compat
from nnunetv2_mamba.training.centermamba_trainer import CenterMambaSAMTrainer


class CenterMambaSAMTrainer_paper(CenterMambaSAMTrainer):
    fixed_settings = load_preset("centermamba-paper").mamba


# The paper's Table III. Its last row, A + B + C, is the plain trainer.
class CenterMambaSAMTrainer_base(CenterMambaSAMTrainer):
    fixed_settings = {"adapters": False, "prior_synthesis": False, "memory_decoder": False}


class CenterMambaSAMTrainer_plusA(CenterMambaSAMTrainer_base):
    fixed_settings = {"adapters": True}


class CenterMambaSAMTrainer_plusAB(CenterMambaSAMTrainer_plusA):
    fixed_settings = {"prior_synthesis": True}


# Our trainer comes first, so that its guards also surround nnU-Net's streaming validation.
class CenterMambaSAMTrainer_SV(CenterMambaSAMTrainer, nnunet_compat.nnUNetTrainer_SV):
    """Runs the final validation with the streaming predictor."""


class CenterMambaSAMTrainer_1epoch(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 1}


class CenterMambaSAMTrainer_5epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 5}


class CenterMambaSAMTrainer_10epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 10}


class CenterMambaSAMTrainer_20epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 20}


class CenterMambaSAMTrainer_50epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 50}


class CenterMambaSAMTrainer_100epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 100}


class CenterMambaSAMTrainer_250epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 250}


class CenterMambaSAMTrainer_500epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 500}


class CenterMambaSAMTrainer_2000epochs(CenterMambaSAMTrainer):
    fixed_settings = {"num_epochs": 2000}
