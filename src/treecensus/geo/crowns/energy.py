"""Format of the energy raster, the output of inference and input of crown delineation.

Band 1 is the energy level: 0 outside crowns, increasing by one per pixel from a crown's edge. Band
2 is the crown probability in percent; values below 5 are stored as 0.
"""

ENERGY_BANDS = ("energy_level", "confidence_pct")
# Maximum distance from its centroid at which a crown is traced: 58 m at 0.6 m, larger than any
# tree.
MAX_CROWN_RADIUS_PX = 96
