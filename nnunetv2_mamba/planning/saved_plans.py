"""The keys that our trainers add to a model's plans.json. Prediction needs nothing else besides the weights."""

from collections.abc import Mapping
from typing import Any

# In a configuration: the network's class and arguments, in the form of nnU-Net's "architecture".
# nnU-Net's model hub accepts only stock classes under "architecture" itself, where format 1 stored ours.
ARCHITECTURE_KEY = "mamba_architecture"
# The training scans' most common orientation, such as "LPS", if the plans' reader does not reorient.
ORIENTATION_KEY = "mamba_orientation"
# The indices of the channels whose training scans were in Hounsfield units. Absent if the raw data was unavailable.
HOUNSFIELD_CHANNELS_KEY = "mamba_hounsfield_channels"
# The entries of dataset.json that describe the prompt. `nnUNetv2_hub package` removes them from that file.
PROMPT_KEY = "mamba_prompt"


def get_architecture(configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Get the network description of a trained model.

    Args:
        configuration: A resolved configuration of the saved plans, in any format.

    Returns:
        The entry with the keys `network_class_name`, `arch_kwargs` and `_kw_requires_import`.
    """
    return configuration.get(ARCHITECTURE_KEY) or configuration["architecture"]
