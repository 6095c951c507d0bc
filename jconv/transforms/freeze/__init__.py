"""`freeze`, and the passes that it runs."""
