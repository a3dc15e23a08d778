"""What the original and XTuner defined. It is released, and its behaviour is frozen."""
