"""Run the command on a GPU, and read what tests/devices/watch.py saw."""

from tests import command


def run(folder, kind, *arguments, code=0, **environment):
    (folder / "where.txt").write_text("")
    plugin = "plugins=[tests.devices.watch]"
    environment |= {"GPU": kind, "HF_HUB_OFFLINE": "1"}
    return command.run(folder, *arguments, plugin, code=code, environment=environment)


def places(folder):
    """Map each sort of work in the last command to the types of device that it was done on."""
    found = {}
    for line in (folder / "where.txt").read_text().splitlines():
        work, device = line.split()
        found.setdefault(work, set()).add(device)
    return found
