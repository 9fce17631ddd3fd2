"""Adapters that plug kvxfer into serving engines."""
