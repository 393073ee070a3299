"""Saved states: writing them, reading them, and refusing those that can't be continued."""
