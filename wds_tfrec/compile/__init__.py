"""From verbs to a program. Nothing here reads the data."""
