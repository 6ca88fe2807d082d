"""Training and evaluation of crown segmentation models."""
