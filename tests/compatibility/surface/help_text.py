"""Reads commands and flags out of `--help`."""

import re


def entries(text, heading):
    """The (term, help) pairs under a heading of click's or argparse's help."""
    block = re.search(rf"^{heading}:\n((?:  .*\n)+)", text, re.M | re.I)
    for entry in re.split(r"^  (?=\S)", block[1], flags=re.M)[1:] if block else ():
        term, *rest = re.split(r"\s{2,}", entry.strip(), maxsplit=1)
        yield term, " ".join(re.sub(r"(?<=\w-)\n\s+", "", "".join(rest)).split())


def flags(text):
    """For each spelling of each flag: (flag, what it takes or "", choices, default or None)."""
    for term, about in entries(text, "options"):
        words = term.replace(",", " ").split()
        takes = " ".join(word for word in words if not word.startswith("-") and word != "/")
        listed = re.search(r"One of ([\w, -]+)\.", about) or re.search(
            r"[<\[{]([\w-]+(?:[|,][\w-]+)+)[>\]}]", term
        )
        # Only a default that is one plain value, since prose may be reworded.
        default = re.search(r"\[default: ([^\s;\]]+)[;\]]", about) or re.search(
            r"Default: (\w[\w.:]*)\.(?: |$)", about
        )
        choices = re.split(r", |[|,]", listed[1]) if listed else []
        for flag in (word for word in words if word.startswith("-")):
            yield flag, takes, choices, default and re.sub(r"^(\d+)\.0$", r"\1", default[1])


def flag_lines(command, text):
    yield f"cli {command}"
    for flag, takes, choices, default in flags(text):
        yield f"cli {command} {flag} {'VALUE' if takes else 'switch'}"
        yield from (f"cli {command} {flag} choice={choice}" for choice in choices)
        if default:
            yield f"cli {command} {flag} default={default}"
    for position, _ in enumerate(entries(text, "arguments")):
        yield f"cli {command} argument {position}"
    terms = [term for term, about in entries(text, "options") if "[required]" in about]
    yield f"cli {command} requires {len(terms)} flags"
