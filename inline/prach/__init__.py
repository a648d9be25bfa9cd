"""Random-access preambles: their sequences and their detection."""
