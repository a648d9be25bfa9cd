"""The radio: PRACH detection and SRS estimation from fronthaul packets. Every module is internal."""

__all__: list[str] = []
