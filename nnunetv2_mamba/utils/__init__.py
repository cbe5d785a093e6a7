"""Errors, atomic writes, the process pool and CUDA graphs."""
