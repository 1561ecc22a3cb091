"""The whole configuration as one document, which `ace-fleet export` and `apply` carry."""
