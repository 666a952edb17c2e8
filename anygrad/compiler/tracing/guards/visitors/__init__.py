"""The visitors that `GuardBuilder` dispatches to, one for each category of Python object."""
