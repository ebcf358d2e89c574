#!/bin/sh
# Gets Node 20+ with npm from conda-forge, inside the project, and does nothing if they are at hand.
set -eu

prefix="$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)/.tools/node"
PATH="$prefix/bin:$PATH"

say() { printf '%s\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }

at_hand() {
    hash -r
    case "$(node --version 2>/dev/null)" in
        v[2-9][0-9].*) has npm ;;
        *) return 1 ;;
    esac
}

at_hand && exit 0

for conda in micromamba mamba conda; do
    has "$conda" || continue
    say "Installing Node from conda-forge into $prefix. Delete that folder to undo it."
    rm -rf "$prefix"
    if "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge 'nodejs=22' && at_hand; then
        say "make finds it there. For other commands: export PATH=\"$prefix/bin:\$PATH\""
        exit 0
    fi
done

say "The tests need Node 20 or later with npm, and could not get them with micromamba, mamba or conda."
say "Install them yourself, and put them first on PATH."
exit 1
