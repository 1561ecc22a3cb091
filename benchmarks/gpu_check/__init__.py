"""Check the GPU path and time it, on random weights, with only torch, triton and numpy."""
