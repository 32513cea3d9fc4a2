"""What the host says of itself: on its consoles, to `brood doctor` and to Prometheus."""
