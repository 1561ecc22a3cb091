"""A database back end, which Django looks for in a module named `base`."""
