"""Opens the locations that a job names."""

from datetime import UTC, datetime

from msgspec.structs import asdict

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pipeline.errors import UsageError, spell
from bbpipe.pipeline.files import lies_in
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.stores.base import Store


def store_at(location: str, job: Job) -> Store:
    """Open a location. A remote store gets its settings from the job's section for its scheme, such as [s3], if any."""
    where = Location(location)
    section = getattr(job, where.scheme.section, None) if where.scheme else None
    settings = asdict(section) if section else {}
    if job.s3.as_of is not None:
        settings.pop("as_of", None)
        if not _is_target_of_copy(location, job):
            settings["as_of"] = past_moment(location, job.s3.as_of)
    return where.open(settings)


def past_moment(location: str, as_of: str) -> datetime:
    """The moment as of which a location is read. Raises UsageError if it cannot be read so."""
    from bbpipe.plan.times import parse_moment

    if not location.startswith("s3://"):
        hint = f"leave out {spell('s3.as_of')}"
        raise UsageError(f"{location} is not in S3, so it cannot be read as it was earlier", hint)
    moment = parse_moment(as_of)
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    if moment > datetime.now(UTC):
        hint = "give a time in the past, with its zone"
        raise UsageError(f"{spell('s3.as_of')} is {moment}, which is still to come", hint)
    return moment


def require_present(store: Store) -> Store:
    """For a command whose work is to change the store."""
    if store.is_past:
        hint = f"leave out {spell('s3.as_of')}"
        raise UsageError(f"{store.location} cannot be changed as it was at an earlier time", hint)
    return store


def _is_target_of_copy(location: str, job: Job) -> bool:
    """A copy reads the past, but writes to the present."""
    is_source = any(lies_in(location, absolute_location(path)) for path in job.source.path)
    return job.kind is JobKind.COPY and not is_source
