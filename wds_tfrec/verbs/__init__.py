"""The verbs of a chain, one to a file. `base.Verb` says what each must answer."""
