"""The products, one package each, and their registry."""
