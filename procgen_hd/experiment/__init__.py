"""What every method shares: run folders, checkpoints, logging, evaluation and sweeps."""
