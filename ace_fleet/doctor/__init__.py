"""`doctor`'s checks: of this machine, of what is stored, and of the running fleet."""
