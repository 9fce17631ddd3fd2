"""`bench ttft`'s router for the first release, whose connector speaks only Mooncake's dialect."""

import json

from kvxfer.bench.ttft import router

Timing = router.Timing


def Router(prefill, decode=None, together=False):
    """NixlConnector's servers keep their own dialect."""
    ours = any("KvxferConnector" in word for word in prefill.command)
    return (Mooncake if ours else router.Router)(prefill, decode, together)


class Mooncake(router.Router):
    def for_prefill(self, header):
        return super().for_prefill(header) | {"transfer_id": header}

    def for_decode(self, header, answer):
        if answer is None and not self.together:
            return None
        command = self.prefill.command
        config = json.loads(command[command.index("--kv-transfer-config") + 1])
        port = config["kv_connector_extra_config"]["bootstrap_port"]
        return {
            "do_remote_prefill": True,
            "transfer_id": header,
            "remote_bootstrap_addr": f"http://127.0.0.1:{port}",
            "remote_engine_id": "kvxfer-dp0",
        }
