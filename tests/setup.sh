#!/bin/sh
# Installs the dependencies of the build, the tests and the demo on Debian, except GCC. With --all, also installs
# the linters, the checkers and the daemons that some tests run. Debian starts those daemons as services.
set -eu
cd "$(dirname "$0")"

min_node_version=26
build_packages="build-essential pkg-config libck-dev libmsgpack-dev libevent-dev libcurl4-openssl-dev
        libmicrohttpd-dev libsodium-dev libncurses-dev uthash-dev"
test_packages="libcriterion-dev libjson-c-dev ca-certificates curl git iproute2 openssl procps python3
        python3-jsonschema util-linux"
checker_packages="clang-22 clang-format-22 clang-tidy-22 clang-tools-22 libclang-rt-22-dev shellcheck spin
        mandoc fish zsh tmux strace"
daemon_packages="haproxy prometheus systemd"
tools_directory=$(dirname "$PWD")/.tools

run_as_root() {
        if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_debian_packages() {
        missing_packages=
        for package; do
                [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
                        missing_packages="$missing_packages $package"
        done
        [ -n "$missing_packages" ] || return 0
        run_as_root apt-get update -qq
        # shellcheck disable=SC2086
        run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
                $missing_packages
}

# Usage: install_conda_packages PREFIX PACKAGE...
install_conda_packages() {
        prefix=$1
        shift
        [ "$(cat "$prefix/.installed-packages" 2>/dev/null)" != "$*" ] || return 0
        if [ -d "$prefix/conda-meta" ]; then action=install; else action=create; fi
        micromamba "$action" --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
        echo "$*" >"$prefix/.installed-packages"
}

require_node_version() {
        version=$(node -p process.versions.node 2>/dev/null) || version=
        [ -z "$version" ] || [ "${version%%.*}" -lt "$min_node_version" ] || return 0
        echo "The tests require Node $min_node_version or later, but found ${version:-none}." \
                "Put either that version or micromamba on PATH." >&2
        exit 1
}

install_npm_packages() {
        ! cmp -s package-lock.json node_modules/.installed-lock || return 0
        npm ci --loglevel=error
        cp package-lock.json node_modules/.installed-lock
}

packages="$build_packages $test_packages"
[ "${1:-}" != --all ] || packages="$packages $checker_packages $daemon_packages"
# shellcheck disable=SC2086
install_debian_packages $packages
if command -v micromamba >/dev/null; then
        # The Python fixtures use the 1.x API of mcp.
        install_conda_packages "$tools_directory" "nodejs>=$min_node_version" python mcp=1.28.1 ruff temporalio-cli
        # A separate environment keeps mypy from constraining the Python version of the tests.
        [ "${1:-}" != --all ] || install_conda_packages "$tools_directory/envs/mypy" mypy
else
        echo "micromamba is not on PATH. Tests that require Python's mcp or Temporal will be skipped."
fi
PATH=$tools_directory/bin:$PATH
require_node_version
install_npm_packages
