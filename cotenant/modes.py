"""The names that the command line, scenarios and the controller share. It imports nothing heavy."""

from enum import StrEnum


class Mode(StrEnum):
    """How the GPU is shared."""

    RADIO_ONLY = "radio-only"
    UNPROTECTED = "unprotected"
    PARTITION = "partition"
    FULL = "full"


class Program(StrEnum):
    """The built-in co-tenants. With none, the GPU's rest is for the commands that join."""

    ENGINE = "engine"
    FLOODER = "flooder"
    NONE = "none"
