"""Reading and writing polygons and tables."""
