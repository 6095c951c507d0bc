"""Reading and running traced programs. Nothing here knows of convolutions.

A call travels `calls.Call` (arrays apart from the rest) -> `program.Program` (a jaxpr with `jit` inlined) ->
`interpreter.Interpreter` (a table of rules). `tracing` ties the three together.
"""
