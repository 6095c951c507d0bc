"""The algorithms that are written in plain JAX, and run on any back end."""
