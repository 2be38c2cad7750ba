# Sourced. Copies the package into $copy until the script ends, and builds its C code there with the given command.
sanitized_copy() {
    copy=$(mktemp -d /var/tmp/bbpipe-sanitized-XXXX)
    trap 'rm -r "$copy"' EXIT
    chmod 755 "$copy"
    cp -aL "$root/bbpipe" "$copy"
    for folder in pgformats pipeline; do
        "$@" -shared -fPIC -g -O1 -fno-sanitize-recover=all -DPy_LIMITED_API=0x030B0000 \
            -I"$("$root/.venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
            "$root/$folder"/native/*.c -o "$copy/bbpipe/$folder/_native.abi3.so"
    done
    export PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0
}
