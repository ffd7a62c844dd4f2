#compdef mcpool mcpoold

local duration=':duration:(30s 5m 1h none)'
local help='(- *)--help[show the help]'
local version='(- *)--version[show the version]'
local socket='--socket=[the socket of the broker]:socket:_files'

local -a subcommands=(
        'run:serve an MCP server on stdin and stdout'
        'call:call one tool'
        'tools:list the tools of a server'
        'status:show pools and sessions'
        'top:show the status, refreshed every second'
        'logs:print events and the stderr of servers'
        'metrics:print Prometheus metrics'
        'doctor:check the installation and the broker'
        'end:close the sessions of a scope'
        'restart:restart the servers of a pool'
        'reload:reload the config file'
        'stop:stop the broker'
        'wrap:add mcpool to the config file of a host'
        'unwrap:remove mcpool from the config file of a host'
)

local -a target=(
        '--url=[a Streamable HTTP server]:URL: '
        '*--header=[send this header to the URL]:header: '
        '--server=[a server in the config file of the broker]:name: '
        '--mode=[how clients share sessions]:mode:(private reuse shared serial)'
        '--tenant=[isolate sessions by tenant]:tenant: '
        '--scope=[keep the session between connections]:id: '
        '--scope-owner=[end the scope when this process exits]:pid:_pids'
        '--max=[maximum number of sessions per pool]:count: '
        '--spares=[number of processes to start in advance]:count: '
        '--idle-timeout=[timeout of a session without clients]'$duration
        '--wait-timeout=[maximum wait for a session of a full pool]'$duration
        '--call-timeout=[timeout of a call]'$duration
        '--drain-timeout=[maximum wait for a cancelled call to finish]'$duration
        '--max-lifetime=[maximum age of an idle session]'$duration
        '--park-after=[delay before an unused server is stopped]'$duration
        '--eager[never park the server]'
        '--keep-detached[never terminate detached descendants]'
        '*--keep-env=[pass a per-terminal variable to the server]:variable:_parameters -g "*export*"'
        '--on-stop=[command to run after each session closes]:command:_cmdstring'
        '--header-command=[command that prints more headers]:command:_cmdstring'
        '--ca-file=[CA certificates to trust]:file:_files'
        '--keep-remote-sessions[do not send DELETE when a session closes]'
)

local -a client=(
        '--protocol=[the MCP revision]:revision:(2025-11-25 2026-07-28)'
        '--json[print JSON]'
)

local -a broker=(
        '--config=[a config file of named servers]:file:_files'
        '--threads=[number of worker threads]:count: '
        '--max-sessions=[maximum number of sessions in all pools]:count: '
        '--exit-when-idle=[idle time before the broker exits]'$duration
        '--listen=[serve HTTP]:address and port: '
        '(--no-auth)--token-file=[bearer tokens for the listener]:file:_files'
        '(--token-file)--no-auth[serve without tokens]'
        '*--allow-host=[accept this Host]:host:_hosts'
        '*--allow-origin=[accept this Origin]:origin: '
        '--ready-fd=[report readiness on this descriptor]:descriptor: '
)

_mcpool_complete_pools() {
        compadd "$@" -- ${(f)"$(mcpool metrics 2>/dev/null | sed -n 's/^mcpool_pool_keys{pool="\([^\\]*\)"}.*/\1/p')"}
}

if [[ $service == mcpoold ]]; then
        _arguments $broker $socket $help $version
        return
fi
if (( CURRENT == 2 )); then
        if [[ $words[2] == -* ]]; then _arguments $help $version; else _describe command subcommands; fi
        return
fi

# The arguments after -- are the server's command.
local -i separator_index=${words[(i)--]}
if (( separator_index < CURRENT )); then
        shift $separator_index words
        (( CURRENT -= separator_index ))
        _normal
        return
fi

shift words
(( CURRENT-- ))
case $words[1] in
run) _arguments $target $socket $help ;;
tools) _arguments $target $client $socket $help ;;
call) _arguments $target $client $socket $help ':tool: ' '::JSON arguments: ' ;;
status) _arguments '--json[print one JSON object]' $socket $help ;;
logs) _arguments '(-f --follow)'{-f,--follow}'[keep printing new lines]' $socket $help '::name:_mcpool_complete_pools' ;;
restart) _arguments $socket $help ':name:_mcpool_complete_pools' ;;
end) _arguments $socket $help ':scope: ' ;;
wrap | unwrap) _arguments {-n,--dry-run}'[print a diff and write nothing]' $help '*:config file:_files' ;;
*) _arguments $socket $help ;;
esac
