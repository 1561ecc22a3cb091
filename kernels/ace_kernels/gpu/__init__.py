"""The GPU back end: Triton kernels, with plain matrix multiplies left to cuBLAS."""
