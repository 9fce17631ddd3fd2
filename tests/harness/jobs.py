"""What an endpoint in this process asks of its workers."""

from kvxfer.protocol.actions import StartJob


def started_jobs(endpoint):
    """Return a list that gets each `StartJob` from now on."""
    handlers, jobs = endpoint._driver.handlers, []
    start = handlers[StartJob]
    handlers[StartJob] = lambda job: (jobs.append(job), start(job))
    return jobs
