"""An `Endpoint` that lives in a daemon, as the program that attaches to it sees it."""
