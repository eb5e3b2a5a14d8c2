"""`launch bench`: how close is a decode step to the least that the hardware allows?"""
