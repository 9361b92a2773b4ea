"""Find the loggers in a config, and check them without building any."""

from typing import Any

from runner.config.settings import PYTHON_OBJECT, Node, Settings
from runner.config.targets import locate, refuse_unknown_arguments
from runner.errors import refuse
from runner.training.tracking.services import service_of


def logger_nodes(settings: Settings) -> dict[str, Node]:
    """Return each logger's config by its dotted key. `logger` holds one, or several by name."""
    of_trainer = settings.trainer.get("logger")
    if of_trainer is False:
        return {}

    nodes: dict[str, Any] = {}
    if isinstance(of_trainer, list | tuple):
        nodes = {f"trainer.logger.{index}": node for index, node in enumerate(of_trainer)}
    elif isinstance(of_trainer, dict) and PYTHON_OBJECT not in of_trainer:
        nodes = {"trainer.logger": of_trainer}

    if settings.logger.get("_target_"):
        nodes["logger"] = settings.logger
    elif "_target_" in settings.logger:
        # `logger=none`, or a logger that an override has switched off with its arguments.
        nodes.update(_named_loggers(settings.logger))
    else:
        nodes.update({f"logger.{name}": node for name, node in settings.logger.items()})

    refuse(
        f"{path}: {node!r} is no logger. Give `logger` a _target_, or named entries that have one."
        for path, node in nodes.items()
        if node is not None and not isinstance(node, dict)
    )
    return {path: node for path, node in nodes.items() if not _is_switched_off(node)}


def check_node(node: Node, path: str) -> None:
    """Refuse a logger whose class, package or arguments are missing or wrong."""
    target = locate(node, path)
    service_of(target).check_installed()
    refuse_unknown_arguments(node, path)


def _named_loggers(group: Node) -> dict[str, Node]:
    return {f"logger.{name}": node for name, node in group.items() if isinstance(node, dict)}


def _is_switched_off(node: Node | None) -> bool:
    return node is None or ("_target_" in node and node["_target_"] is None)
