"""The back end for NVIDIA GPUs, whose kernels are in kernel/cuda.

Each task gets a kernel of its own, with all its numbers as constants, which NVRTC
compiles while JAX lowers the program. So an install needs no CUDA toolkit, and no
table of templates for each rank, degree and number of channels.
"""
