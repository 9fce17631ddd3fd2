from tests.daemon.conftest import start  # noqa: F401
