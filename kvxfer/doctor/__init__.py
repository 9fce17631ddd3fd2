"""Checks of a host, and of its path to a decode daemon. `checkup.examine` runs them all."""
