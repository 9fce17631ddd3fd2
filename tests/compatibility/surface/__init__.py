"""What a build of kvxfer offers its users, as one fact a line.

Every fact is observed as a user would observe it: from public names, `--help`, a scrape of real
daemons, and a real vLLM engine. So additions and moves of modules lose no line.

Two harmless changes do lose a line: a required parameter that gets a default, and a keyword-only
one that becomes positional. Not seen here: the labels of the NIC metrics (no NIC, no sample), the
defaults of the connector's keys, and the wire protocol.
"""
