"""Functions from a function to a faster one with the same meaning."""
