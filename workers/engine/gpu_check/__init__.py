"""Check and time the GPU path on random weights. It needs torch, triton, numpy and safetensors."""
