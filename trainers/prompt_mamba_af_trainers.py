"""Prompt-Mamba-AF's trainers. Checkpoints store these names, so they are permanent."""

from nnunetv2_mamba.planning.presets import load_preset
from nnunetv2_mamba.training import nnunet_compat
from nnunetv2_mamba.training.prompt_mamba_trainer import PromptMambaTrainer


class PromptMambaTrainer_paper(PromptMambaTrainer):
    fixed_settings = load_preset("prompt-mamba-paper").mamba


# The paper's Table 12: each row adds one component to the row before.
class PromptMambaTrainer_baseline(PromptMambaTrainer):
    fixed_settings = {
        "prompt": "none",
        "global_mixer": "attention",
        "channel_attention": False,
        "window_attention": False,
        "boundary_filter": False,
    }


class PromptMambaTrainer_plusPrompt(PromptMambaTrainer_baseline):
    fixed_settings = {"prompt": "auto"}


class PromptMambaTrainer_plusMamba(PromptMambaTrainer_plusPrompt):
    fixed_settings = {"global_mixer": "mamba"}


class PromptMambaTrainer_plusCSA(PromptMambaTrainer_plusMamba):
    fixed_settings = {"channel_attention": True}


class PromptMambaTrainer_plusSSA(PromptMambaTrainer_plusCSA):
    fixed_settings = {"window_attention": True}


class PromptMambaTrainer_plusFilter(PromptMambaTrainer_plusSSA):
    fixed_settings = {"boundary_filter": True}


# The full network with one component removed or replaced.
class PromptMambaTrainer_noPrompt(PromptMambaTrainer):
    fixed_settings = {"prompt": "none"}


class PromptMambaTrainer_randomPrompt(PromptMambaTrainer):
    fixed_settings = {"prompt": "random"}


class PromptMambaTrainer_noMamba(PromptMambaTrainer):
    fixed_settings = {"global_mixer": "none"}


# Our trainer comes first, so that its guards also surround nnU-Net's streaming validation.
class PromptMambaTrainer_SV(PromptMambaTrainer, nnunet_compat.nnUNetTrainer_SV):
    """Runs the final validation with the streaming predictor."""


class PromptMambaTrainer_1epoch(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 1}


class PromptMambaTrainer_5epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 5}


class PromptMambaTrainer_10epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 10}


class PromptMambaTrainer_20epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 20}


class PromptMambaTrainer_50epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 50}


class PromptMambaTrainer_100epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 100}


class PromptMambaTrainer_250epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 250}


class PromptMambaTrainer_500epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 500}


class PromptMambaTrainer_2000epochs(PromptMambaTrainer):
    fixed_settings = {"num_epochs": 2000}
