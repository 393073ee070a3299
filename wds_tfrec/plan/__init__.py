"""Who reads which records, and in which order: pure functions, with no I/O.

Saved loader states depend on every result here. A change to one needs a new state version.
"""
