"""Commands that check or measure a setup: `plan`, `doctor`, `gate` and `bench`."""
