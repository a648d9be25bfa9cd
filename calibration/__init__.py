"""Measure a card and fit the sizer's latency model. Every module is internal."""

__all__: list[str] = []
