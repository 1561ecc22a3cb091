"""Placing a deployment's replicas on workers, and commands to them."""
