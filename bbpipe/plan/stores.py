"""Opens the locations that a job names."""

from msgspec.structs import asdict

from bbpipe.config import Job
from bbpipe.repository.location import Location
from bbpipe.repository.stores.base import Store


def store_at(location: str, job: Job) -> Store:
    """Open a location. A remote store gets its settings from the job's section for its scheme, such as [s3], if any."""
    where = Location(location)
    section = getattr(job, where.scheme.section, None) if where.scheme else None
    return where.open(asdict(section) if section else {})
