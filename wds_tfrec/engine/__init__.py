"""From what a plan names to records: fetching and framing, on threads and within a budget."""
