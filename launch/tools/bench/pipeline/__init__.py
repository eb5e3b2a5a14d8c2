"""A simulation of a pipeline under load: the real driver, and ranks that only take the time that real ones would."""
