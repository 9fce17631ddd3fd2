"""The launch line of FastDeploy's transfer benchmark, put into kvxfer's own."""

from kvxfer.util import checks

_DEFAULTS = {"--decode-ip": "127.0.0.1", "--decode-zmq-port": "9882", "--decode-rdma-port": "9881"}
_ROLE = "--splitwise-role"


def translate(arguments: list[str]) -> list[str]:
    """Rewrite a line that starts with a flag and has `--splitwise_role`; leave any other as is."""
    if not arguments or not arguments[0].startswith("-"):
        return arguments
    values, rest, words = dict(_DEFAULTS), [], iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if (flag := flag.replace("_", "-")) in (_ROLE, *_DEFAULTS):
            values[flag] = value if equals else next(words, "")
        else:
            rest.append(word)
    if _ROLE not in values:
        return arguments
    checks.choice("--splitwise_role", values[_ROLE], ("decode", "prefill"))
    host, port = values["--decode-ip"].strip("[]"), values["--decode-zmq-port"]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if values[_ROLE] == "prefill":  # it learns the data port from decode
        return ["prefill", "--to", address, *rest]
    data_port = values["--decode-rdma-port"]
    # Like that benchmark's server, it ends with its client.
    return ["decode", "--once", "--listen", address, "--data-port", data_port, *rest]
