"""Which tokens run in each step. Bookkeeping only: no tensors."""
