"""Training and evaluation of tree-cover models."""
