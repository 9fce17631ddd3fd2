"""Real ends in real processes, with pools whose every byte can be checked. Needs no torch."""
