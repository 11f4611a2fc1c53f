"""What is particular to NVIDIA GPUs: Triton kernels, and CUDA graphs."""
