"""The threads that move the slices of all of an endpoint's channels."""

from contextlib import ExitStack

from kvxfer.errors import SetupError
from kvxfer.native import _core
from kvxfer.transport import tuning
from kvxfer.transport.progress_table import ProgressTable


class Workers(ExitStack):
    """Close it after the channels, and before the table. Only a sender has a `table`."""

    def __init__(
        self,
        events: _core.EventQueue,
        device: _core.Device | None = None,
        table: ProgressTable | None = None,
    ) -> None:
        super().__init__()
        self.watch: _core.ProgressWatch | None = None
        """Tells the workers of the layers that our own table publishes."""
        self.doorbell = 0
        """The one that it waits on."""
        try:
            self.pool = pool = _core.WorkerPool(tuning.pool(), device, events)
            self.callback(pool.close)
            if table:
                self.doorbell = table.take_doorbell(self)
                self.watch = _core.ProgressWatch(pool, table.native, self.doorbell, tuning.SPIN_NS)
                self.callback(self.watch.close)
        except RuntimeError as error:  # no thread, descriptor or GPU memory is left
            self.close()
            raise SetupError(f"cannot start an endpoint's workers: {error}") from None
