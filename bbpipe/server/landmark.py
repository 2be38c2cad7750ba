"""Tells whether two connections have reached one server. Behind a TCP balancer, one address leads to several."""

from bbpipe.contracts.facts import WalHeld
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, spell
from bbpipe.pipeline.messages import Fact
from bbpipe.server import commands
from bbpipe.server.connection import Connection

_TELLING_SETTINGS = ("port", "cluster_name", "transaction_read_only", "server_version")


class Landmark(Fact, frozen=True):
    """A feature of one connection's server that another connection can look for."""

    slot: str | None
    """The name of a temporary replication slot. No other server has it, so finding it is proof."""
    settings: dict[str, str]
    """The settings to compare if there is no such replication slot.

    They tell a primary from its standby, but cannot tell apart two standbys that are set up alike.
    """


class LandmarkSeen(Fact, frozen=True):
    """The backup's connection has found the landmark of the WAL's connection."""


def can_see_slots(connection: Connection) -> bool:
    return connection.is_sql or connection.major >= Since.READ_REPLICATION_SLOT


def landmark_of(connection: Connection, temporary_slot: str | None, *, for_sql: bool = False) -> Landmark:
    """Choose a landmark that another connection can see: one of the same kind, or with `for_sql`, an SQL one."""
    if temporary_slot and (for_sql or can_see_slots(connection)):
        return Landmark(temporary_slot, {})
    return Landmark(None, {name: connection.show(name) for name in _TELLING_SETTINGS})


def sees(connection: Connection, landmark: Landmark) -> bool:
    if landmark.slot:
        return commands.has_slot(connection, landmark.slot)
    return all(connection.show(name) == value for name, value in landmark.settings.items())


def two_servers(message: str) -> RunError:
    hint = f"in {spell('source.dsn')}, name the server itself, and not a load balancer in front of several"
    return RunError(message, hint)


def await_wal_connection(connection: Connection, context: Context) -> None:
    """Make sure that the WAL's connection has reached the same server, and wait until it holds the WAL."""
    if not sees(connection, context.wait(Landmark)):
        raise two_servers("the connections for the data and the WAL reached different servers")
    context.post(LandmarkSeen())
    context.wait(WalHeld)
