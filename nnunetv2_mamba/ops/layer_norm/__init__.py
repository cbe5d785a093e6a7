"""Layer normalisation of narrow rows, on which PyTorch's CUDA kernel leaves most threads idle."""
