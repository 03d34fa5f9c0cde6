"""What keeps a run safe: noticing a divergence, rolling back from it, and stopping when asked to."""
