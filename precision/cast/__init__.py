"""Which op gets which dtype, and carrying that out."""
