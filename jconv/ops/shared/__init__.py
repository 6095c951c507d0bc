"""What the families of convolutions share: from a user's arguments to a checked call."""
