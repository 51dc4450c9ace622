"""The ways to run a plan: the C++ kernel, CUDA kernels and XLA operations."""
