"""Connections between processes: authentication, heartbeats and calls, on one control thread."""
