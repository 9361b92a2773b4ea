"""Tell from the files read in the Hugging Face cache which commits a run used."""

import re
from collections.abc import Iterable
from pathlib import Path

import attrs

_CACHED = re.compile(
    r"(?P<folder>.*/(?:models|datasets)--(?P<name>[^/]+))/(?P<table>snapshots|refs)/(?P<rest>.+)"
)


@attrs.frozen
class HubCommit:
    """`ref` is the cache's file for the branch or tag that gave the commit; None if pinned."""

    name: str
    commit: str
    ref: str | None = None


def is_cached(path: str) -> bool:
    return _CACHED.fullmatch(path.replace("\\", "/")) is not None


def commits_used(paths: Iterable[str]) -> list[HubCommit]:
    """Find the commits that `paths` lie in, and among `paths` the refs that lead to them."""
    found = [_CACHED.fullmatch(path.replace("\\", "/")) for path in paths]
    cached = [match for match in found if match]
    refs = {}
    for match in cached:
        if match["table"] == "refs":
            refs[match["folder"], _commit_in(match[0])] = match[0]

    commits = set()
    for match in cached:
        if match["table"] == "snapshots":
            commit = match["rest"].partition("/")[0]
            name = match["name"].replace("--", "/")
            commits.add(HubCommit(name, commit, refs.get((match["folder"], commit))))
    return sorted(commits, key=lambda used: (used.name, used.commit))


def commit_change(used: HubCommit, loaded: list[HubCommit]) -> str | None:
    """Compare with what this process has `loaded`, or else with the cache. No host is asked."""
    current = [other.commit for other in loaded if other.name == used.name]
    if not current and used.ref is not None:
        current = [_commit_in(used.ref) or used.commit]
    if not current or used.commit in current:
        return None
    return f"{used.name} went from commit {used.commit[:12]} to {current[0][:12]}"


def _commit_in(ref: str) -> str | None:
    try:
        return Path(ref).read_text(encoding="utf-8").strip()
    except OSError:
        return None
