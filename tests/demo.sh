#!/usr/bin/env bash
# Demonstrates pooling and cleanup with the official "everything" server and a temporary broker.
# Usage: demo.sh BUILD_DIRECTORY
set -euo pipefail

tests_directory=$(realpath "$(dirname "$0")")
PATH=$(realpath "$1"):$tests_directory/node_modules/.bin:$tests_directory/../.tools/bin:$PATH
if ! command -v mcp-server-everything >/dev/null; then
        echo "The demo's server is not installed: run 'make setup' first." >&2
        exit 1
fi

directory=$(mktemp -d)
export MCPOOL_SOCKET=$directory/socket XDG_RUNTIME_DIR=$directory MCPOOL_BROKER_TIMEOUT=20s
trap 'mcpool stop >/dev/null 2>&1 || true; rm -rf "$directory"' EXIT

get_time_ms() {
        echo $((${EPOCHREALTIME/[.,]/} / 1000))
}

run_timed() {
        local start
        start=$(get_time_ms)
        "$@"
        echo "($(($(get_time_ms) - start)) ms)"
}

print_and_run() {
        echo "\$ ${*@Q}" | sed -E "s/'([-a-z]+)'/\1/g"
        "$@"
}

wait_until() {
        local deadline=$((SECONDS + 30))
        until "$@"; do
                if ((SECONDS > deadline)); then
                        echo "Timed out waiting for: $*" >&2
                        exit 1
                fi
                sleep 0.01
        done
}

get_busy_server_pid() {
        mcpool status --json | node -p 'JSON.parse(fs.readFileSync(0)).sessions.find(s => s.in_flight).pid'
}

has_exited() {
        [[ ! -e /proc/$1 ]]
}

was_reclaimed() {
        mcpool status --json | grep -q '"client_died":1'
}

printf '\n1. A cold call starts the broker and the server.\n\n'
run_timed print_and_run mcpool call --mode reuse echo '{"message":"cold"}' -- mcp-server-everything

printf '\n2. The next call reuses that server from the pool.\n\n'
run_timed print_and_run mcpool call --mode reuse echo '{"message":"pooled"}' -- mcp-server-everything

printf '\n3. A client with a dedicated server has a ten-minute call in flight.\n\n'
mcpool run -- mcp-server-everything >"$directory/responses" 2>/dev/null <<'EOF' &
{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"demo","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}
{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"trigger-long-running-operation","arguments":{"duration":600,"steps":6000},"_meta":{"progressToken":1}}}
EOF
client_pid=$!
disown
wait_until grep -qs notifications/progress "$directory/responses"
server_pid=$(get_busy_server_pid)
print_and_run mcpool status

printf '\n4. The client is killed. Its server ignores EOF during a call, and would keep running.\n\n'
echo "\$ kill -9 $client_pid"
kill -9 "$client_pid"
run_timed wait_until has_exited "$server_pid"
wait_until was_reclaimed
printf 'The session was reclaimed, and server %s has exited.\n\n' "$server_pid"
print_and_run mcpool status
