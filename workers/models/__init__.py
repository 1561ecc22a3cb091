"""Reads what a model is from its small files, without torch and without its weights."""
