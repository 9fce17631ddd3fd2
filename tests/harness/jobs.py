"""What an endpoint in this process has asked of its workers."""

from kvxfer.protocol.actions import Complete


def started_jobs(endpoint):
    """Return a list that gets the parts of each transfer that ends from now on."""
    handlers, parts = endpoint._driver.handlers, []
    complete = handlers[Complete]

    def note(action):
        parts.extend(endpoint._handshake.view(action.state).parts)
        complete(action)

    handlers[Complete] = note
    return parts
