"""Finds the backup that a name stands for, as `list` prints it."""

import os

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.series import place_of_series, with_time


def with_names_resolved(job: Job, config_place: str | None = None) -> Job:
    """Give each backup that the job names its whole location.

    A name in `source.path` is sought in the place that comes first there, or else in `config_place`. That of a parent
    is sought in the target's place. A word that is a path on this host stays one.
    """
    source, paths = job.source, list(job.source.path)
    if paths[1:] and all(map(may_be_name, paths[1:])) and _is_place(paths[0], job):
        config_place, *paths = paths
    if config_place:
        paths = [locate(each, config_place, job) if may_be_name(each) else each for each in paths]
    parent = source.incremental_from
    if parent and parent != "latest" and may_be_name(parent) and (place := _place_of_target(job)):
        parent = locate(parent, place, job)
    return replace(job, source=replace(source, path=paths, incremental_from=parent))


def may_be_name(text: str) -> bool:
    is_relative = text not in ("", "-") and ":/" not in text and not text.startswith(("/", "~", "./", "../"))
    return is_relative and not os.path.lexists(text)


def locate(name: str, place: str, job: Job) -> str:
    """The location of the backup with that name. `place` may also be a folder inside one, such as that of a series."""
    # These take long to import, and most commands are given no name.
    from bbpipe.plan.stores import store_at
    from bbpipe.repository.place import Place

    folder = store_at(absolute_location(place), job)
    if _is_backup(location := f"{folder.location.rstrip('/')}/{name.rstrip('/')}", job):
        return location
    above = Place.around(folder.child("any")).location
    if above != folder.location and _is_backup(location := f"{above.rstrip('/')}/{name.rstrip('/')}", job):
        return location
    raise RunError(f"{folder.location} has no backup named {name}", f"`bbpipe list {folder.location}` shows the names")


def _is_backup(location: str, job: Job) -> bool:
    from bbpipe.plan.stores import store_at
    from bbpipe.repository.backup import Backup

    store = store_at(absolute_location(location), job)
    return store.exists() and Backup.find(store) is not None


def _is_place(text: str, job: Job) -> bool:
    location = Location.parse(text)
    return (location.is_remote or os.path.isdir(location.text)) and not _is_backup(text, job)


def _place_of_target(job: Job) -> str | None:
    path = job.target.path
    if job.kind is not JobKind.BACKUP or not path or Location(path).is_stdio:
        return None
    return place_of_series(path) or os.path.dirname(absolute_location(with_time(path, 0)))
