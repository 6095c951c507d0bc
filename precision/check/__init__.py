"""`verify` and `search`: comparing with float32, and placing the blame."""
