"""Engines tell each other which prefixes they hold, and agree on fetching them."""
