"""Check either back end against stored reference vectors."""
