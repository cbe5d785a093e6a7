"""Mamba's causal depthwise convolution with its SiLU, which cuDNN runs far below the memory bandwidth."""
