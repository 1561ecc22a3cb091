"""What the control plane tells Prometheus and its log about itself and the fleet."""
