"""Measuring candidates, and keeping the times."""
