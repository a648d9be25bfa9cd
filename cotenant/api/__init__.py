"""The Python interface that `cotenant` exports. Like the commands, it is built on `cli/job.py` and `card.py`."""
