"""What each verb of a pipeline does to the samples that pass through it."""
