"""Who reads which items, and in which order: pure functions, with no I/O.

A state stores the numbers of its `Order`, so these may be tuned freely. A change to what an order
means needs a new state version.
"""
