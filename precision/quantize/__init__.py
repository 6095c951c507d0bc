"""`quantize_model`: calibration, and the int8 pass."""
