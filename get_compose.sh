#!/bin/sh
# Puts Docker Compose into a folder, for the tests that let it read our files: get_compose.sh FOLDER
# It needs no Docker for that. Debian 12 has only version 1, so it comes from conda-forge.
set -eu
program=$1/docker-compose
[ -x "$program" ] && exit

if docker compose version >/dev/null 2>&1; then
    printf '#!/bin/sh\nexec docker compose "$@"\n' > "$program"
    chmod +x "$program"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    "$conda" create --quiet --yes --prefix "$work/env" --channel conda-forge 'docker-compose>=5,<6'
    cp "$work/env/bin/docker-compose" "$program"
else
    echo "Neither Docker Compose nor conda is installed, so the tests that need Compose will be skipped" >&2
fi
