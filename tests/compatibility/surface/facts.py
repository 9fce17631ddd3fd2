"""Lines for what kvxfer gives and reads at run time: JSON keys, metrics and variables."""

import contextlib
import os
from unittest import mock

ENUMERATED_LABELS = {"choice", "direction", "le", "mode", "outcome", "reason", "transport"}


def keys(name, data, path=""):
    if isinstance(data, list):
        for item in data:
            yield from keys(name, item, f"{path}[]")
    elif isinstance(data, dict) and not path.endswith("nics"):  # those keys are this host's
        for key, value in data.items():
            yield f"json {name} {path}.{key}"
            yield from keys(name, value, f"{path}.{key}")


def metrics(where, text):
    # Not at the top: this import copies the environment, and the first record counts that as
    # `bench serve` reading KVXFER_LISTEN.
    from prometheus_client.parser import text_string_to_metric_families

    for family in text_string_to_metric_families(text):
        if not family.name.startswith("kvxfer_"):
            continue
        name = f"metric {where} {family.name}{'_total' * (family.type == 'counter')}"
        yield f"{name} {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                yield f"{name} label {label}"
                if label in ENUMERATED_LABELS and where == "library":
                    yield f"{name} label {label}={value}"


@contextlib.contextmanager
def variables_read(candidates=()):
    """Collect the variables that are looked up. An empty one counts as unset."""
    seen, lookup = set(), type(os.environ).__getitem__

    def spy(environment, key):
        if os.fsdecode(key).startswith(("KVXFER_", "KVCACHE_")):
            seen.add(os.fsdecode(key))
        return lookup(environment, key)

    # The candidates are set, so that code which walks the environment is seen too.
    with (
        mock.patch.dict(os.environ, dict.fromkeys(candidates, "")),
        mock.patch.object(type(os.environ), "__getitem__", spy),
    ):
        yield seen
