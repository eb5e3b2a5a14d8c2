"""The layers from which every model and drafter is built."""
