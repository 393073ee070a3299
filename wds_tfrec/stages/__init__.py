"""What running verbs are made of: the rows that pass, their origins, and the counters."""
