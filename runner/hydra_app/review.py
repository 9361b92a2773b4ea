"""Warn of what a composed config will not do, though its user may expect it."""

from contextlib import suppress

from omegaconf import DictConfig, OmegaConf

from runner.config.settings import check, resolved
from runner.errors import UserError
from runner.hydra_app import unused_overrides
from runner.hydra_app.resolvers import FINDINGS
from runner.runs import fingerprint


def warnings(config: DictConfig) -> list[str]:
    """Return the warnings for a config that `Loader` has composed."""
    findings = OmegaConf.select(config, FINDINGS)
    found = unused_overrides.warnings(config)
    if findings.stray:
        keys = ", ".join(findings.stray)
        found.append(f"{keys}: not used, because the runner has no such key.")

    moving = _keys_that_move_the_run(config, list(findings.varying))
    if moving:
        found.append(
            f"{', '.join(moving)}: the value follows the time or the command's wording, so the "
            "next command starts a new run. To go on with this one, use run=DIRECTORY."
        )
    return found


def _keys_that_move_the_run(config: DictConfig, varying: list[str]) -> list[str]:
    if not varying:
        return []
    deciding = {"name", "output_root", "hydra.run.dir"}
    # A wrong config is refused by the caller's own check.
    with suppress(UserError):
        deciding.update(fingerprint.identity(check(resolved(config))))
    return [key for key in varying if key in deciding]
