"""Classifies cache misses from the history of requests, and explains them in words."""
