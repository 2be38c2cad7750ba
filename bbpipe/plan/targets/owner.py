"""Settles who is to own the files of a target on this host."""

import grp
import os
import pwd

from bbpipe.contracts.directives import Owner
from bbpipe.pipeline.errors import UsageError, spell, spell_set
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.plan.base import Plan


def choose_owner(plan: Plan) -> Owner | None:
    """Return who is to own the files, or None if that is the user who runs bbpipe."""
    target, is_root = plan.job.target, os.geteuid() == 0
    if target.owner:
        owner = named_owner(target.owner)
        if not is_root and owner.uid != os.geteuid():
            raise UsageError("only root can give files to another user", f"run as {target.owner}, or as root")
    elif is_root:
        status = os.stat(nearest_existing(target.path))
        owner = Owner(status.st_uid, status.st_gid)
        if not owner.uid and plan.job.kind.makes_directory:
            plan.warn(
                "the files will belong to root, so no server can start on them",
                spell_set("target.owner", "postgres"),
            )
    else:
        return None
    return None if (owner.uid, owner.gid) == (os.geteuid(), os.getegid()) else owner


def named_owner(text: str) -> Owner:
    user, _, group = text.partition(":")
    try:
        if user.isdecimal() and group.isdecimal() and max(int(user), int(group)) < (1 << 32) - 1:
            return Owner(int(user), int(group))
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        return Owner(account.pw_uid, grp.getgrnam(group).gr_gid if group else account.pw_gid)
    except (KeyError, OverflowError):
        raise UsageError(
            f'{spell("target.owner")} "{text}" is not known on this host', 'give "user", "user:group" or "uid:gid"'
        ) from None
