"""The kernels, written in Pallas for Mosaic GPU: a folder for each family, and what they share."""
