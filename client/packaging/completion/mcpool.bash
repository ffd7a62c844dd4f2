# bash completion for mcpool and mcpoold
# shellcheck shell=bash

_mcpool_complete() {
        mapfile -t COMPREPLY < <(compgen "$@" -- "${COMP_WORDS[COMP_CWORD]#=}")
}

_mcpool_complete_files() {
        compopt -o filenames 2>/dev/null
        _mcpool_complete -f
}

# Lists only the names that need no quoting, because compgen expands its word list.
_mcpool_list_pools() {
        "$1" metrics 2>/dev/null | sed -n 's|^mcpool_pool_keys{pool="\([[:alnum:]@._:-]*\)"}.*|\1|p'
}

# Succeeds if the word at the cursor is the value of an option.
_mcpool_complete_value() {
        local option=${COMP_WORDS[COMP_CWORD - 1]}

        [[ $option == = ]] && option=${COMP_WORDS[COMP_CWORD - 2]}
        case $option in
        --mode) _mcpool_complete -W 'private reuse shared serial' ;;
        --protocol) _mcpool_complete -W '2025-11-25 2026-07-28' ;;
        --socket | --config | --token-file | --ca-file) _mcpool_complete_files ;;
        --keep-env) _mcpool_complete -e ;;
        --on-stop | --header-command) _mcpool_complete -c ;;
        --*-timeout | --max-lifetime | --park-after | --exit-when-idle) _mcpool_complete -W '30s 5m 1h none' ;;
        --url | --header | --server | --tenant | --scope | --scope-owner | --max | --spares) ;;
        --threads | --max-sessions | --listen | --allow-host | --allow-origin | --ready-fd) ;;
        *) return 1 ;;
        esac
        return 0
}

# Succeeds if the word at the cursor is part of the server's own command.
_mcpool_complete_server_command() {
        local i

        for ((i = 2; i < COMP_CWORD; i++)); do
                [[ ${COMP_WORDS[i]} == -- ]] || continue
                if ((i + 1 == COMP_CWORD)); then _mcpool_complete -c; else _mcpool_complete_files; fi
                return 0
        done
        return 1
}

_mcpool() {
        local commands='run call tools status top logs metrics doctor end restart reload stop wrap unwrap'
        local target='--url --header --server --mode --tenant --scope --scope-owner --max --spares
                --idle-timeout --wait-timeout --call-timeout --drain-timeout --max-lifetime --park-after --eager
                --keep-env --keep-detached --on-stop --header-command --ca-file --keep-remote-sessions --'

        COMPREPLY=()
        if ((COMP_CWORD == 1)); then
                _mcpool_complete -W "$commands --help --version"
                return
        fi
        _mcpool_complete_server_command || _mcpool_complete_value && return

        case ${COMP_WORDS[1]}:${COMP_WORDS[COMP_CWORD]} in
        run:*) _mcpool_complete -W "$target --socket --help" ;;
        call:* | tools:*) _mcpool_complete -W "$target --protocol --json --socket --help" ;;
        status:*) _mcpool_complete -W '--json --socket --help' ;;
        logs:-*) _mcpool_complete -W '--follow --socket --help' ;;
        wrap:-* | unwrap:-*) _mcpool_complete -W '--dry-run --help' ;;
        *:-*) _mcpool_complete -W '--socket --help' ;;
        logs:*) _mcpool_complete -W "mcpoold $(_mcpool_list_pools "$1")" ;;
        restart:*) _mcpool_complete -W "$(_mcpool_list_pools "$1")" ;;
        wrap:* | unwrap:*) _mcpool_complete_files ;;
        esac
}

_mcpoold() {
        COMPREPLY=()
        _mcpool_complete_value || _mcpool_complete -W '--socket --config --threads --max-sessions --exit-when-idle --listen
                --token-file --no-auth --allow-host --allow-origin --ready-fd --help --version'
}

complete -F _mcpool mcpool
complete -F _mcpoold mcpoold
