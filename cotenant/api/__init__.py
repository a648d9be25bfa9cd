"""The public Python interface, which `cotenant` exports. Like the commands, it is built on `cli/setup.py`."""
