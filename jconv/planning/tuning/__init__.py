"""Measuring and checking candidates, and keeping the results."""
