"""Changes to the primary's tables. Each transaction is noted in the model as soon as it has committed."""

from histories.server import MOST_PREPARED, PREPARED, Rows, Table, committed, table_prepared_by
from histories.steps.menu import Menu
from histories.world import World

WRITES = Menu()
FILLER_BYTES = 500
"""So a page holds 15 rows."""
FEWEST_TABLES, MOST_TABLES = 2, 5


@WRITES.step(weight=1, when=lambda world: len(world.primary.tables) < MOST_TABLES)
def create_table(world: World) -> None:
    name = f"t{world.new_number()}"
    tablespace = world.random.choice(_tablespaces(world))
    world.say(f"create {name} in {tablespace}")
    world.primary.execute(f"CREATE TABLE {name} (id int PRIMARY KEY, mark int, filler text) TABLESPACE {tablespace}")
    _note(world, name, {})
    _insert(world, name, world.random.randint(400, 900))
    world.primary.execute(f"VACUUM FREEZE {name}")


@WRITES.step(weight=1, when=lambda world: len(world.primary.tables) > FEWEST_TABLES)
def drop_table(world: World) -> None:
    name = _any_table(world)
    world.say(f"drop {name}")
    world.primary.execute(f"DROP TABLE {name}")
    world.primary.advance({other: table for other, table in world.primary.rows.items() if other != name})


@WRITES.step(weight=3)
def add_rows(world: World) -> None:
    _grow(world, _any_table(world), world.random.randint(20, 300))


@WRITES.step(weight=3)
def update_rows(world: World) -> None:
    name, every, mark = _any_table(world), world.random.randint(40, 200), world.new_number()
    world.say(f"update one row in {every} of {name}")
    world.primary.execute(f"UPDATE {name} SET mark = {mark} WHERE id % {every} = 0")
    _note(world, name, {key: mark if key % every == 0 else old for key, old in world.primary.rows[name].items()})


@WRITES.step(weight=2)
def delete_rows(world: World) -> None:
    name = _any_table(world)
    first = world.random.choice([0, *world.primary.rows[name]])
    _delete(world, name, first, first + world.random.randint(5, 80))


@WRITES.step(weight=1)
def vacuum(world: World) -> None:
    _maintain(world, f"VACUUM {world.random.choice(['', 'FREEZE '])}{_any_table(world)}")


@WRITES.step(weight=4)
def shrink_and_regrow(world: World) -> None:
    """VACUUM truncates a table, which then grows again. Checkpoints put the two in different WAL summaries."""
    name = max(world.random.sample(world.primary.tables, 2), key=lambda name: len(world.primary.rows[name]))
    ids = sorted(world.primary.rows[name])
    if ids:
        _delete(world, name, ids[int(len(ids) * world.random.uniform(0.4, 0.8))], ids[-1])
    _maintain(world, f"VACUUM {name}")
    if world.chance(0.7):
        checkpoint(world)
    _grow(world, name, world.random.randint(40, 250))
    if world.chance(0.5):
        checkpoint(world)


@WRITES.step(weight=1)
def rewrite_table(world: World) -> None:
    name = _any_table(world)
    rewrites = [f"VACUUM FULL {name}", f"CLUSTER {name} USING {name}_pkey", f"REINDEX TABLE {name}"]
    _maintain(world, world.random.choice(rewrites))


@WRITES.step(weight=0.5)
def truncate_and_refill(world: World) -> None:
    name = _any_table(world)
    world.say(f"TRUNCATE {name}")
    world.primary.execute(f"TRUNCATE {name}")
    _note(world, name, {})
    _grow(world, name, world.random.randint(200, 600))


@WRITES.step(weight=1.5, when=lambda world: world.has_tablespace)
def move_table(world: World) -> None:
    _maintain(world, f"ALTER TABLE {_any_table(world)} SET TABLESPACE {world.random.choice(_tablespaces(world))}")


@WRITES.step(weight=1)
def checkpoint(world: World) -> None:
    world.say("CHECKPOINT")
    world.primary.checkpoint()


@WRITES.step(weight=1.5, when=lambda world: len(world.primary.rows.get(PREPARED, {})) < MOST_PREPARED)
def prepare(world: World) -> None:
    """The transaction fills a table of its own, so that its locks hold up no other step."""
    primary, number, count = world.primary, world.new_number(), world.random.randint(20, 200)
    world.say(f"prepare a transaction that creates t{number}")
    primary.execute(
        f"BEGIN; CREATE TABLE t{number} (id int PRIMARY KEY, mark int, filler text);"
        f"INSERT INTO t{number} SELECT generate_series(1, {count}), {number}, repeat('z', {FILLER_BYTES});"
        f"PREPARE TRANSACTION '{number} {count}'"
    )
    _note(world, PREPARED, {**primary.rows.get(PREPARED, {}), number: count})


@WRITES.step(weight=4, when=lambda world: PREPARED in world.primary.rows)
def end_prepared(world: World) -> None:
    primary, prepared = world.primary, dict(world.primary.rows[PREPARED])
    number, verb = world.random.choice(sorted(prepared)), world.random.choice(["COMMIT", "COMMIT", "ROLLBACK"])
    count = prepared.pop(number)
    world.say(f"{verb} PREPARED, for t{number}")
    primary.execute(f"{verb} PREPARED '{number} {count}'")
    created: Rows = table_prepared_by(number, count) if verb == "COMMIT" else {}
    primary.advance({**committed(primary.rows), **created, **({PREPARED: prepared} if prepared else {})})


def _any_table(world: World) -> str:
    return world.random.choice(world.primary.tables)


def _tablespaces(world: World) -> list[str]:
    return ["pg_default", "extra"] if world.has_tablespace else ["pg_default"]


def _note(world: World, name: str, table: Table) -> None:
    world.primary.advance({**world.primary.rows, name: table})


def _maintain(world: World, statement: str) -> None:
    """Runs a statement that leaves the rows as they are."""
    world.say(statement)
    world.primary.execute(statement)
    world.primary.advance()


def _delete(world: World, name: str, first: int, last: int) -> None:
    world.say(f"delete rows {first} to {last} of {name}")
    world.primary.execute(f"DELETE FROM {name} WHERE id BETWEEN {first} AND {last}")
    _note(world, name, {key: mark for key, mark in world.primary.rows[name].items() if not first <= key <= last})


def _grow(world: World, name: str, count: int) -> None:
    world.random.choice([_insert, _copy])(world, name, count)


def _next_ids(world: World, name: str, count: int) -> range:
    first = max(world.primary.rows[name], default=0) + 1
    return range(first, first + count)


def _insert(world: World, name: str, count: int) -> None:
    ids, mark = _next_ids(world, name, count), world.new_number()
    world.say(f"insert {count} rows into {name}")
    world.primary.execute(
        f"INSERT INTO {name} SELECT generate_series({ids[0]}, {ids[-1]}), {mark}, repeat('x', {FILLER_BYTES})"
    )
    _note(world, name, {**world.primary.rows[name], **dict.fromkeys(ids, mark)})


def _copy(world: World, name: str, count: int) -> None:
    """COPY extends a table by more pages than it fills, and no WAL record names the empty ones."""
    ids, mark = _next_ids(world, name, count), world.new_number()
    world.say(f"COPY {count} rows into {name}")
    with world.primary.connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
        copy.write("".join(f"{key}\t{mark}\t{'y' * FILLER_BYTES}\n" for key in ids))
    _note(world, name, {**world.primary.rows[name], **dict.fromkeys(ids, mark)})
