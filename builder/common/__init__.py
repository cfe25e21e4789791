"""What all of the builder shares: progress, child processes, shapes, profiles and results."""
