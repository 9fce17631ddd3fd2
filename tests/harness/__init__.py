"""Real endpoints in real processes, with pools whose every byte can be checked without torch."""
