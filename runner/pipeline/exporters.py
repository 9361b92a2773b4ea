"""Build the exporters that a config names."""

from runner.config.settings import Settings
from runner.config.targets import instantiate
from runner.errors import UserError
from runner.exporting.artifact import top_name
from runner.exporting.contract import Exporter
from runner.exporting.released import as_exporter
from runner.runs.directory import RunDirectory


def build_exporters(settings: Settings, run: RunDirectory) -> dict[str, Exporter]:
    """Return each exporter by its name in results, in the user's order."""
    exporters = {}
    writers = {run.packed.name: "the packed model"}
    for key, node in settings.exporter_nodes.items():
        exporter = as_exporter(instantiate(node, key))
        written = top_name(exporter.file_name)
        if written in writers:
            raise UserError(
                f"{key}: {written} is already the file of {writers[written]}. Remove this "
                "exporter, or give its class another file_name."
            )
        writers[written] = key
        name = key.removeprefix("exporters.")
        if key == "exporter":
            name = exporter.name
        exporters[name] = exporter
    return exporters
