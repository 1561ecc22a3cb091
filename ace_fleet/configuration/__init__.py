"""`ace-fleet export` and `ace-fleet apply`: the configuration as a YAML file."""
