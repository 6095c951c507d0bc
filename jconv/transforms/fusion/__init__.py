"""The fusion pass: `driver` applies a table of patterns to a program."""
