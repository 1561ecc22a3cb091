"""The gateway's CPU, hit rate and endurance."""
