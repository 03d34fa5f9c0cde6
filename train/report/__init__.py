"""What a run tells about itself: its evaluations, its metrics, its progress bar, its verdict and its report."""
