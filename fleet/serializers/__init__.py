"""The validation that REST, the pages and the configuration file share."""
