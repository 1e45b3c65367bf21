#!/bin/sh
# Build step: install.sh REQUIREMENTS [SYSTEM_PACKAGE...]
set -eu
requirements=$1
shift
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -qq --no-install-recommends ca-certificates python3 python3-venv "$@" > /dev/null
rm -rf /var/lib/apt/lists/*

# The host's pip settings and CA bundle are lent for this one step, so that no layer holds them.
lent=$(mktemp -d)
if [ -n "${HOST_PIP:-}" ]; then
    python3 -c '
import sys, urllib.request
for name in ("pip.conf", "ca.pem"):
    with open(f"{sys.argv[2]}/{name}", "wb") as file:
        file.write(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{sys.argv[1]}/{name}").read())
' "$HOST_PIP" "$lent"
    export PIP_CONFIG_FILE="$lent/pip.conf"
    if [ -s "$lent/ca.pem" ]; then export PIP_CERT="$lent/ca.pem"; fi
fi
export PIP_QUIET=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# NVIDIA's base has an older Python. uv fetches the build that this release of it pins by hash.
version=$(cat "$(dirname "$0")/.python-version")
if ! command -v "python$version" > /dev/null; then
    python3 -m venv "$lent/uv"
    "$lent/uv/bin/pip" install uv==0.14.1
    SSL_CERT_FILE=${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt} UV_PYTHON_BIN_DIR=/usr/local/bin \
        "$lent/uv/bin/uv" python install --no-cache --install-dir /opt/python "$version"
fi
# By its real path. Made through a link, the environment would not find a moved Python's library.
"$(realpath "$(command -v "python$version")")" -m venv /opt/venv

# A hashed file lists everything, and an older pip cannot resolve extras among hashes.
if grep -q -e --hash= "$requirements"; then export PIP_NO_DEPS=1; fi
/opt/venv/bin/pip install --requirement "$requirements"
rm -rf "$lent"
