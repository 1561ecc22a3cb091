"""Check and time the GPU path on random weights, with no network.

It needs torch, Triton, NumPy and safetensors. The parts that serve also need what the engine's
cache imports: aiohttp, msgspec and sortedcontainers.
"""
