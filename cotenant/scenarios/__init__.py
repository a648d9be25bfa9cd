"""Scenario files, and the ones that are shipped."""
