"""Tree cover at 1 m from satellite or aerial imagery, after Reiner et al. 2023."""
