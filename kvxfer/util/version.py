"""Which release this is."""

from importlib import metadata

try:
    __version__ = metadata.version("kvxfer")
except metadata.PackageNotFoundError:  # a checkout that is not installed
    __version__ = "unknown"
