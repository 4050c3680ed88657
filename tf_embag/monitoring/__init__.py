"""What a model's tables cost, and how they fare in training."""
