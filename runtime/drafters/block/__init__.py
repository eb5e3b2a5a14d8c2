"""DFlash, DFlash2 and DSpark: small transformers that draft a whole block in one pass, from the target's features."""
