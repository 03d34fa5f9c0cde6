"""Training: the launch scripts and the one loop that they share."""
