"""Guards: the conditions under which a trace is valid for a later call."""
