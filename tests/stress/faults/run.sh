#!/bin/bash
# Fails each allocation and system call that the scenarios below reach, one in each run of a broker.
# The broker may fail to start, or reject a client with an error. It must not crash, hang, or leak a server.
#
# Usage: run.sh FAULTY_BROKER [MAX_RUNS], in an empty directory, with mcpool and the fixtures on PATH.
set -u
broker=$1
max_runs=${2:-100000}
export MCPOOL_FAULT_SITES=$PWD/sites MCPOOL_SOCKET=$PWD/socket MOCK_LOG=$PWD/servers XDG_RUNTIME_DIR=$PWD
export MCPOOL_BROKER_TIMEOUT=5s # below the timeout of each client
truncate --size 64K sites
mkfifo ready requests

print_request() { printf '{"jsonrpc":"2.0","id":%s,"method":"%s","params":{%s}}\n' "$@"; }
print_call() { print_request "$1" tools/call "\"name\":\"$2\",\"arguments\":{$3}${4:-}"; }
modern_meta='"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}'

{
        print_request 1 initialize '"protocolVersion":"2025-11-25","capabilities":{"sampling":{}}'
        echo '{"jsonrpc":"2.0","method":"notifications/initialized"}'
        print_request 2 tools/list ''
        print_request 3 logging/setLevel '"level":"info"'
        print_request 4 resources/subscribe '"uri":"file:///a"'
        print_call 5 progress '"steps":1' ',"_meta":{"progressToken":"t"}'
        print_call 6 echo "\"text\":\"$(printf '%070000d' 0)\",\"times\":2"
        print_call 7 sample ''
        print_call 8 stderr '"text":"noted"'
        echo "[$(print_request 9 ping '')]"
        echo 'not JSON'
} > legacy.in
{
        print_request 1 server/discover "$modern_meta"
        print_call 2 get_pid '' ",$modern_meta"
} > modern.in
{
        head -n 2 legacy.in
        print_call 2 crash '"status":3,"text":"gone"'
} > crash.in
head -n -2 legacy.in > dedicated.in
echo '{"mcpServers":{"named":{"command":"mock_server","env":{"A":"b"},"pool":{"mode":"serial"}}}}' > config.json

fail() {
        echo "run $run: $1" >&2
        cat broker.err client.err >&2
        kill -KILL "$pid" 2> /dev/null
        exit 1
}

count_sites() { od -An -tu4 -N4 sites | tr -d ' '; }

# The host must receive every response, or an error message on stderr.
run_client() {
        local input=$1 request_count=$2 status
        shift 2
        timeout 20 mcpool run "$@" < "$input" > client.out 2> client.err
        status=$?
        [ "$status" -lt 124 ] || fail "mcpool run $* hung or crashed"
        grep -q '^mcpool' client.err || [ "$(grep -c '"id":[0-9].*"\(result\|error\)":' client.out)" -ge "$request_count" ] ||
                fail "mcpool run $* lost a response"
}

# EOF is forwarded to a dedicated server, so it is sent only after the last response or the shim's exit.
run_dedicated_client() {
        local input=$1 last_id=$2 shim status
        shift 2
        : > client.out
        timeout 20 mcpool run "$@" < requests > client.out 2> client.err &
        shim=$!
        exec 4> requests
        cat "$input" >&4
        while kill -0 "$shim" 2> /dev/null && ! grep -q "\"id\":$last_id,\"\(result\|error\)" client.out; do
                sleep 0.01
        done
        exec 4>&-
        wait "$shim"
        status=$?
        # The shim exits with the status of a server that could not start, or that SIGPIPE or SIGTERM has ended.
        case $status in
        126 | 141 | 143) ;;
        *) [ "$status" -lt 124 ] || fail "mcpool run $* hung or crashed, with status $status" ;;
        esac
}

run_command() {
        timeout 20 mcpool "$@" > client.out 2> client.err
        [ $? -lt 124 ] || fail "mcpool $* hung or crashed"
}

run_library_client() {
        timeout 20 library_client 4 mock_server < /dev/null > client.out 2> client.err
        [ $? -lt 124 ] || fail 'the library hung or crashed'
}

# The broker is its own remote server, so one request exercises the HTTP client and the listener.
get_listener_url() {
        echo "http://127.0.0.1:$(ss -Hltnp | sed -n "s/.*127.0.0.1:\([0-9]*\) .*pid=$pid,.*/\1/p")/mcp/named"
}

run_scenario() {
        case $1 in
        dedicated) run_dedicated_client dedicated.in 8 -- mock_server ;;
        private) run_client legacy.in 9 --spares 1 -- mock_server ;;
        reuse) run_client legacy.in 9 --mode reuse --spares 1 -- mock_server ;;
        shared) run_client legacy.in 9 --mode shared -- mock_server ;;
        named) run_client legacy.in 9 --server named && run_command reload && run_command restart named ;;
        scope) run_client legacy.in 9 --scope run --on-stop true -- mock_server && run_command end run ;;
        modern) run_client modern.in 2 --mode reuse -- mock_server ;;
        remote) run_client legacy.in 9 --url "$(get_listener_url)" --header 'X-Test: 1' ;;
        remote_modern) run_client modern.in 2 --url "$(get_listener_url)" ;;
        library) run_library_client ;;
        crash) run_client crash.in 2 --mode reuse -- mock_server && run_dedicated_client crash.in 2 -- mock_server ;;
        esac
}

check_servers_exited() {
        local server event
        while read -r server event _; do
                [ "$event" != started ] || timeout 10 tail --sleep-interval 0.01 --pid "$server" -f /dev/null ||
                        fail "server $server is still running"
        done < servers
}

run_once() {
        local startup_error
        : > servers
        "$broker" --config config.json --threads 2 --listen 127.0.0.1:0 --no-auth --ready-fd 3 3> ready 2> broker.err &
        pid=$!
        read -r startup_error < ready
        if [ -z "$startup_error" ]; then
                run_scenario "$1"
                kill -TERM "$pid"
        fi
        timeout 20 tail --sleep-interval 0.01 --pid "$pid" -f /dev/null || fail 'the broker does not stop'
        wait "$pid"
        [ $? -le 1 ] || fail 'the broker crashed'
        check_servers_exited
}

run=0
for scenario in dedicated private reuse shared named scope modern library crash remote remote_modern; do
        previous_count=-1
        while [ "$previous_count" != "$(count_sites)" ] && [ $((++run)) -le "$max_runs" ]; do
                previous_count=$(count_sites)
                run_once "$scenario"
        done
done
echo "$(count_sites) sites failed, one in each run: no crash, no hang, no leaked server"
