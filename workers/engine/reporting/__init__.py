"""What an engine tells its worker and the bus."""
