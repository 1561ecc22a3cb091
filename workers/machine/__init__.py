"""What this machine has: devices, ports, programs and folders."""
