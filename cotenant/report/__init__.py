"""What a run leaves behind: its summary, its record and its view in the terminal."""
