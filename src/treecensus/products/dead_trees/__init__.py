"""Standing dead trees from aerial imagery, after Cheng et al. 2024."""
