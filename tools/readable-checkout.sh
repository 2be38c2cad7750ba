# To be sourced at the top of the checkout. Some tests run bbpipe as an ordinary user, who cannot reach a checkout in a
# place such as root's home. There, this moves into a copy of the tracked files, $copy, which is removed at the exit.
copy=
if ((EUID == 0)) && ! setpriv --reuid=65534 --regid=65534 --clear-groups head -c0 "$PWD/bbpipe/__init__.py" 2>/dev/null; then
    copy=$(mktemp -d /var/tmp/bbpipe-checkout-XXXX)
    trap 'rm -rf "$copy"' EXIT
    echo "$0: only root can read $PWD, so testing a copy of its tracked files in $copy" >&2
    # The packaging tests ask git which files to ship, and the upgrade tests install a release from its history.
    git -c advice.detachedHead=false clone --quiet --no-checkout --no-hardlinks . "$copy"
    git -C "$copy" reset --quiet
    git ls-files -z | xargs -0 cp --parents --no-dereference -t "$copy"
    chmod -R a+rX "$copy"
    chmod go= "$copy/.git"
    cd "$copy"
fi
