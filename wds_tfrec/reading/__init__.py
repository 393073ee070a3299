"""The one way from URLs to records, and from a record to a sample."""
