"""Model training and evaluation."""
