"""`launch bench recovery`: the pause that streams see when a rank is killed."""
