#!/bin/sh
# Unpacks the distribution's nginx into a folder, unless the machine has one: get_nginx.sh FOLDER
# Installing the package would need root, and would start a web server on port 80.
set -eu
folder=$1
PATH="$folder:$PATH:/usr/sbin" command -v nginx >/dev/null && exit

if ! command -v apt-get >/dev/null; then
    echo "The router needs nginx in front of it: install it with your package manager" >&2
    exit 1
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/cache"
(
    cd "$work"
    set -- -q -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)"
    apt-get "$@" update
    # Before Debian 12 and Ubuntu 24.04, the program is in the second.
    for package in nginx nginx-light; do
        apt-get "$@" download "$package"
        dpkg-deb --extract "$package"_*.deb files
        [ ! -x files/usr/sbin/nginx ] || break
    done
)
"$work/files/usr/sbin/nginx" -v
cp "$work/files/usr/sbin/nginx" "$folder/nginx"
