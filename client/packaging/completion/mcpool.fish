function __mcpool_command_is
    set -l words (commandline -opc)
    not contains -- -- $words; and contains -- "$words[2]" $argv
end

function __mcpool_list_pools
    mcpool metrics 2>/dev/null | string replace -rf '^mcpool_pool_keys\{pool="([^\\\\]*)"\}.*' '$1'
end

# The arguments after -- are the server's command.
function __mcpool_complete_server_command
    set -l words (commandline -opc)
    set -l separator_index (contains -i -- -- $words); or return
    set -e words[1..$separator_index]
    set words (string escape -- $words) (commandline -ct)
    complete -C "$words"
end

set -l first -c mcpool -n '__mcpool_command_is ""'
set -l target -c mcpool -n '__mcpool_command_is run call tools'
set -l duration -x -a '30s 5m 1h none'

complete -c mcpool -f -a '(__mcpool_complete_server_command)'
complete $first -a run -d 'Serve an MCP server on stdin and stdout'
complete $first -a call -d 'Call one tool'
complete $first -a tools -d 'List the tools of a server'
complete $first -a status -d 'Show pools and sessions'
complete $first -a top -d 'Show the status, refreshed every second'
complete $first -a logs -d 'Print events and the stderr of servers'
complete $first -a metrics -d 'Print Prometheus metrics'
complete $first -a doctor -d 'Check the installation and the broker'
complete $first -a end -d 'Close the sessions of a scope'
complete $first -a restart -d 'Restart the servers of a pool'
complete $first -a reload -d 'Reload the config file'
complete $first -a stop -d 'Stop the broker'
complete $first -a wrap -d 'Add mcpool to the config file of a host'
complete $first -a unwrap -d 'Remove mcpool from the config file of a host'
complete $first -l version -d 'Show the version'

complete -c mcpool -l help -d 'Show the help'
complete -c mcpool -n 'not __mcpool_command_is "" wrap unwrap' -l socket -rF -d 'The socket of the broker'
complete -c mcpool -n '__mcpool_command_is status call tools' -l json -d 'Print JSON'
complete -c mcpool -n '__mcpool_command_is call tools' -l protocol -x -a '2025-11-25 2026-07-28' -d 'The MCP revision'
complete -c mcpool -n '__mcpool_command_is logs' -s f -l follow -d 'Keep printing new lines'
complete -c mcpool -n '__mcpool_command_is logs restart' -a '(__mcpool_list_pools)'
complete -c mcpool -n '__mcpool_command_is wrap unwrap' -F
complete -c mcpool -n '__mcpool_command_is wrap unwrap' -s n -l dry-run -d 'Print a diff and write nothing'

complete $target -l url -x -d 'A Streamable HTTP server'
complete $target -l header -x -d 'Send this header to the URL'
complete $target -l server -x -d 'A server in the config file of the broker'
complete $target -l mode -x -a 'private reuse shared serial' -d 'How clients share sessions'
complete $target -l tenant -x -d 'Isolate sessions by tenant'
complete $target -l scope -x -d 'Keep the session between connections'
complete $target -l scope-owner -x -a '(__fish_complete_pids)' -d 'End the scope when this process exits'
complete $target -l max -x -d 'Maximum number of sessions per pool'
complete $target -l spares -x -d 'Number of processes to start in advance'
complete $target -l idle-timeout $duration -d 'Timeout of a session without clients'
complete $target -l wait-timeout $duration -d 'Maximum wait for a session of a full pool'
complete $target -l call-timeout $duration -d 'Timeout of a call'
complete $target -l drain-timeout $duration -d 'Maximum wait for a cancelled call to finish'
complete $target -l max-lifetime $duration -d 'Maximum age of an idle session'
complete $target -l park-after $duration -d 'Delay before an unused server is stopped'
complete $target -l eager -d 'Never park the server'
complete $target -l keep-detached -d 'Never terminate detached descendants'
complete $target -l keep-env -x -a '(set -xn)' -d 'Pass a per-terminal variable to the server'
complete $target -l on-stop -x -d 'Command to run after each session closes'
complete $target -l header-command -x -d 'Command that prints more headers'
complete $target -l ca-file -rF -d 'CA certificates to trust'
complete $target -l keep-remote-sessions -d 'Do not send DELETE when a session closes'
