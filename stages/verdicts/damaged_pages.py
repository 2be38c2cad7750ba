"""What a run does about pages of its source that fail their checksums."""

from collections.abc import Iterable

from bbpipe.contracts.facts import PagesDamaged
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamagedPagesError, spell_set

MAX_FILES = 100
"""The most files whose damaged blocks are noted, which keeps a backup's record small."""

_REPAIR = "repair the source, or copy from another server"
_ALLOWED_HINT = f"the copy is finished, and marked as damaged; {_REPAIR}"


class DamageLog:
    """The damaged pages that one stage has met."""

    def __init__(self, context: Context, *, allows_damage: bool) -> None:
        self._context = context
        self._allows_damage = allows_damage
        self._blocks: dict[str, list[int]] = {}

    def note(self, path: bytes, block: int) -> None:
        name = path.decode(errors="backslashreplace")
        if name in self._blocks or len(self._blocks) < MAX_FILES:
            self._blocks.setdefault(name, []).append(block)

    def spoil(self, message: str) -> None:
        """Make the run end with exit 3. If the job allows damage, the copy is finished, and marked with the notes."""
        context = self._context
        if self._allows_damage:
            context.post(fact := PagesDamaged(context.name, self._blocks))
            # Once the fact has come back, no stage can hear of this one's end without having it.
            context.wait_until(lambda: context.latest(PagesDamaged, context.name) == fact)
        hint = (
            _ALLOWED_HINT
            if self._allows_damage
            else f"{_REPAIR}; to finish the copy all the same, {spell_set('source.allow_damaged_pages')}"
        )
        context.spoil(DamagedPagesError(message, hint), may_commit=self._allows_damage)


def damaged_blocks(facts: Iterable[PagesDamaged]) -> dict[str, list[int]] | None:
    """Join what the stages have posted. The result is None if no stage has met damage."""
    joined: dict[str, list[int]] | None = None
    for fact in facts:
        joined = joined or {}
        for path, blocks in fact.blocks.items():
            joined[path] = sorted({*joined.get(path, []), *blocks})
    return None if joined is None else dict(sorted(joined.items())[:MAX_FILES])
