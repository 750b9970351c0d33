"""What our connectors need of a configuration on Ascend, put there while vllm-ascend checks it."""

from typing import Any

from vllm.platforms import current_platform

from vllm_ascend_k3.kv_transfer import CONNECTOR, STORE_CONNECTOR, connectors_of, other_connectors
from vllm_ascend_k3.logger import logger
from vllm_ascend_k3.patching import patched

_RECOMPUTE = "recompute_scheduler_enable"


def register() -> None:
    """vllm-ascend acts on its settings before any connector exists."""
    check_stock = current_platform.check_and_update_config

    def check(config: Any) -> None:
        transfer = config.kv_transfer_config
        if {CONNECTOR, STORE_CONNECTOR}.isdisjoint(connectors_of(transfer)):
            check_stock(config)
            return
        _adjust(config)
        # vllm-ascend refuses "recompute" for hybrid models, whose failed blocks the scheduler cannot place.
        # Our connectors name whole requests, and those it does recompute.
        others = set(other_connectors(transfer))
        if transfer.kv_role == "kv_producer":
            others.discard("MooncakeConnectorV2")  # It loads nothing there.
        policy = transfer.kv_load_failure_policy if others else "fail"
        with patched(transfer, kv_load_failure_policy=policy):
            check_stock(config)

    current_platform.check_and_update_config = check


def _adjust(config: Any) -> None:
    from vllm_ascend_k3.kv_transfer import model_id
    from vllm_ascend_k3.kv_transfer.reader import wait_for_the_transport

    transfer = config.kv_transfer_config
    children = transfer.get_from_extra_config("connectors", [])
    settings = [
        transfer.kv_connector_extra_config,
        *(x.get("kv_connector_extra_config", {}) for x in children),
    ]
    if not any("model_id" in each for each in settings):
        model_id.prepare(config)
    wait_for_the_transport()  # Here, because another connector may be the one that creates the engine.
    if transfer.has_connector("AscendStoreConnector"):
        logger.warning_once(
            "AscendStoreConnector knows a model by its folder's name, and computes on after a load that "
            "failed. Use %s in its place",
            STORE_CONNECTOR,
        )
    # Decode prefills whenever a handoff fails, and two of vllm-ascend's settings take it that it never does.
    if transfer.kv_role == "kv_consumer" and CONNECTOR in connectors_of(transfer):
        _keep_engines_in_step(config)
        _keep_prefill_weights(config)


def _keep_engines_in_step(config: Any) -> None:
    """Under the recompute scheduler, DP engines do not tell each other the size of a step.

    One that prefills would then enter another collective for its experts than the rest, and all would hang.
    """
    settings = config.additional_config or {}
    # The second is the deprecated place, which the first outranks.
    holders = settings.get("scheduler_config") or {}, settings
    holder = next((holder for holder in holders if _RECOMPUTE in holder), None)
    if holder is None or not _is_on(holder, _RECOMPUTE):
        return
    holder[_RECOMPUTE] = False
    logger.warning(
        "Turning %s off: decode prefills when a handoff fails, and under that scheduler this can hang a DP "
        "group. A feature that needs the scheduler needs vllm-ascend's own connector and proxy",
        _RECOMPUTE,
    )


def _keep_prefill_weights(config: Any) -> None:
    """With up to 1,024 batched tokens on A3, the stock prolog frees the projections that a prompt needs."""
    settings = {"enable_mlapo": True} | (config.additional_config or {})
    # vllm-ascend refuses the setting where it would do nothing, as in the configuration of a GQA draft.
    applies = _is_on(settings, "enable_mlapo") and getattr(config.model_config, "is_deepseek_mla", False)
    config.additional_config = (config.additional_config or {}) | {"mlapo_keep_prefill_weights": applies}


def _is_on(settings: dict[str, Any], name: str) -> bool:
    from vllm_ascend.ascend_config import validate_additional_config_bool

    return bool(validate_additional_config_bool(settings[name], f"additional_config.{name}"))
