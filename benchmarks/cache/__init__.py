"""The tree, its eviction policies, and what reuse saves."""
