"""What must be free before an endpoint starts."""

from kvxfer.errors import SetupError
from kvxfer.util import descriptors


def check_descriptors() -> None:
    if why := descriptors.shortage(descriptors.FOR_AN_ENDPOINT):
        raise SetupError(f"cannot start an endpoint: {why}")
