"""The `backup` and `restore` commands, and their archive format."""
