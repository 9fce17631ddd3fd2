"""SGLang's entry point into kvxfer. It runs in every process of every server.

SGLang has no registry of back ends, so it is hooked, but only once something names ours. Until then
this imports no more of kvxfer: prometheus_client must not load before SGLang has set it up.
"""

import pkgutil
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from kvxfer.errors import SetupError

NAME = "kvxfer"
SERIES = "1.0."
"""The releases of SGLang whose private names, and whose order of calls, we know."""
LOADED_NS = time.time_ns()
"""Before this process has read any weights."""
_UTILS = "sglang.srt.disaggregation.utils"
_RESOLUTION_HOOK = "sglang.srt.arg_groups.resolution_hooks:register_resolution_hook"
_PREFILL = "sglang.srt.disaggregation.prefill:PrefillBootstrapQueue"
_DECODE = "sglang.srt.disaggregation.decode:DecodePreallocQueue"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
# What each function of `hooks` is wrapped around.
_HOOKS = {
    f"{_UTILS}:get_kv_class": "get_kv_class",
    f"{_UTILS}:poll_and_all_reduce": "poll_and_fence",
    f"{_PREFILL}._init_kv_manager": "start_manager",
    f"{_PREFILL}.create_sender": "begin_sender",
    f"{_DECODE}._init_kv_manager": "start_manager",
    f"{_DECODE}._create_receiver_and_enqueue": "begin_receiver",
    f"{_DECODE}._pre_alloc": "admit_receiver",
    f"{_UPDATER}._observe_weight_load": "note_new_weights",
    "sglang.srt.managers.scheduler:Scheduler.process_input_requests": "check_weights",
}


def register() -> None:
    """Let SGLang accept the name `kvxfer` as a transfer back end."""
    try:
        _check_version()
    except SetupError as error:
        # SGLang would only log an exception, and go on.
        if any(word.rpartition("=")[2] == NAME for word in _values_of_the_flag()):
            raise SystemExit(str(error)) from None
    else:
        pkgutil.resolve_name(_RESOLUTION_HOOK)("handle_pd_disaggregation")(_allow_dcp)
    pkgutil.resolve_name("sglang.srt.server_args:add_disagg_transfer_backend_choices")([NAME])
    pkgutil.resolve_name(f"{_UTILS}:TransferBackend")._missing_ = classmethod(_add_member)


def misfit(what: object) -> SetupError:
    return SetupError(
        f"kvxfer does not fit SGLang {version('sglang')}: {what}. Install SGLang {SERIES}x, or "
        "another release of kvxfer."
    )


def _allow_dcp(server_args: Any, check: Callable[[Any], None]) -> None:
    """This check lets only back ends that it knows serve a context-parallel decode."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.arg_groups.overrides import declare_resolution

    settings = resolving_view(server_args)
    if settings.disaggregation_transfer_backend != NAME or (size := settings.dcp_size) == 1:
        return check(server_args)
    declare_resolution(server_args, NAME, dcp_size=1)
    check(server_args)
    declare_resolution(server_args, NAME, dcp_size=size)


def _values_of_the_flag() -> list[str]:
    flags = [n for n, word in enumerate(sys.argv) if word.startswith("--disaggregation-transfer")]
    return [word for n in flags for word in sys.argv[n : n + 2]]


def _check_version() -> None:
    if not version("sglang").startswith(SERIES):
        raise misfit("its back ends have no stable interface")


def _add_member(backends: Any, value: object) -> Any:
    """The enum calls this for a value that it lacks, which is our first sign of the flag."""
    if value != NAME:
        return None
    _install_hooks()
    member = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    backends._value2member_map_[NAME] = member
    return member


def _install_hooks() -> None:
    _check_version()
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        hooks = pkgutil.resolve_name(f"{__package__}.hooks")
        originals = {target: pkgutil.resolve_name(target) for target in _HOOKS}
    except (ImportError, AttributeError) as error:
        raise misfit(error) from error
    for target, hook in _HOOKS.items():
        HookRegistry.register(target.replace(":", "."), getattr(hooks, hook), HookType.AROUND)
    HookRegistry.apply_hooks()
    for target, original in originals.items():
        if pkgutil.resolve_name(target) is original:
            raise misfit(f"{target} could not be hooked")
