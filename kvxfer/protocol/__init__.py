"""The messages between endpoints, and every decision about a transfer.

Nothing here does I/O, starts a thread or reads a clock. A `Machine` is told the time and what has
happened, and answers with actions for its owner to carry out. So the simulation in the tests runs
this very code, under any order of events.
"""
