"""The settings of the Beaver paper, as synthetic loads."""
