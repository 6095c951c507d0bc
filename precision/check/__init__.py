"""Checks a function under autocast against float32.

A `CheckedCall` gives the outputs and gradients. Its `Reference` runs it in float32 and sets the tolerances. A `Verdict`
runs it under one policy and judges it, with a `Simulation` where near ties must be told from bad arithmetic. `Blame`
experiments on that simulation to find the `Fault`s of a `Report`.
"""
