"""Sweepers and launchers, which Hydra takes only from its own namespace.

Every Hydra app in the environment runs these modules when it starts, and again in its workers. So
they hold no state, change nothing until `install` is called, and import what they need when they
are used. Hydra leaves out modules whose names begin with an underscore.
"""

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import OmegaConf


def install() -> None:
    """Put our classes behind Hydra's own options, which keep their names and their keys."""
    # The search for plugins comes first: it runs their modules again, which stores their options.
    plugins = Plugins.instance()
    store = ConfigStore.instance()

    from .cluster import LocalCluster, Slurm
    from .grid import Grid
    from .local import Parallel, Serial
    from .study import Study

    # That search does not see into an editable install.
    plugins.register(Study)
    for group, name, plugin, defaults in (
        ("sweeper", "basic", Grid, {}),
        ("launcher", "basic", Serial, {}),
        ("launcher", "joblib", Parallel, {}),
        ("launcher", "submitit_local", LocalCluster, {}),
        ("launcher", "submitit_slurm", Slurm, {"max_num_timeout": 100}),
    ):
        plugins.register(plugin)
        is_installed = f"{name}.yaml" in store.list(f"hydra/{group}")
        if is_installed:
            original = store.load(f"hydra/{group}/{name}.yaml").node
            target = f"{plugin.__module__}.{plugin.__name__}"
            node = OmegaConf.merge(original, {"_target_": target}, defaults)
            store.store(name, node, f"hydra/{group}", provider="shrink_runner")
