"""Programs that run nnU-Net's commands, and the checks of their environment."""
