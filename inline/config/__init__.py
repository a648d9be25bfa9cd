"""Cells, from a scenario's ``radio`` block or from a gNB config."""
