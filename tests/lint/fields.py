"""Checks that only a struct's own module (NAME.c and NAME.h) writes its fields.

Usage: fields.py FILE... -- COMPILER_FLAG...

FILE is relative to the working directory. A write is an assignment, a compound assignment, `++` or `--`.
`a->b.c[0] = 1` writes both `b` and `c`, unless the struct that has `c` is the writer's own: a module may
keep its state embedded in another's struct. A write through a pointer to a field, as by memset(), is not
detected, and neither is the assignment of a whole struct through a pointer. Prints one line for each
violation, and exits with status 1 if there is any.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

# Plain data with no invariant that a module maintains: any file may write these structs.
EXEMPT_STRUCTS = {
    # Values and byte ranges.
    *("span", "buffer", "splice", "digest", "client_id", "record_ref", "scope_id"),
    # Configuration.
    *("options", "spec", "process_settings", "settings", "listener_settings"),
    # Messages, filled by the sender or the parser.
    *("frame", "message", "parse_error", "shim_message", "keeper_status", "journal_record", "mcpool_reply"),
    # Parameters and results of one call.
    *("channel_request", "lease_request", "upstream_request", "launch_request", "connect_options"),
    *("launch_result", "exec_parameters", "keeper_setup", "server_exit", "lease_recovery_state"),
    "binding_status",
    # The base struct that each transport embeds, and whose flags it sets.
    "upstream",
    # Records in the shared segment. segment.h names the writer of each field.
    *("segment", "record", "shared_table", "shared_counters"),
    *("shared_client", "shared_pool", "shared_session", "shared_lease"),
}

# The links and heads of <sys/queue.h> and uthash, which the macros of an intrusive container write.
LINK_FIELD_PATTERN = "::((tq|stq|sq|sl|l)[eh]_(first|last|next|prev)|hh)$"
HASH_MACROS = ("HASH_ADD_KEYPTR_BYHASHVALUE", "HASH_DELETE_HH")
MAX_MEMBER_DEPTH = 5

BINDING_PATTERN = re.compile(r'^(.+):(\d+):\d+: note: "(\w+)" binds here$', re.MULTILINE)
PRINTED_PATTERN = re.compile(r'^Binding for "(\w+)":\n(.*)$', re.MULTILINE)
STRUCT_NAME_PATTERN = re.compile(r"(?:struct|union) .*?(\w+) \{$")


class Write(NamedTuple):
    path: str
    line_number: int
    expression: str
    struct_name: str
    struct_path: str


def build_query(module: Path) -> list[str]:
    """Returns clang-query commands that bind "write" to each written member, and "struct" to its struct."""
    commands = [
        "set bind-root false",
        "set output diag",
        "enable output print",
        'let owner recordDecl(unless(isExpansionInSystemHeader())).bind("struct")',
        f'let link fieldDecl(matchesName("{LINK_FIELD_PATTERN}"))',
        'let field memberExpr(member(fieldDecl(hasDeclContext(owner), unless(link)))).bind("write")',
        f'let own fieldDecl(isExpansionInFileMatching("(^|/){module}[.][ch]$"))',
        "let lvalue0 ignoringParenImpCasts(field)",
    ]
    # Matchers cannot recurse, so lvalueN descends through at most N `.` and `[]` operators.
    for depth in range(MAX_MEMBER_DEPTH):
        inner = "unless(isArrow()), unless(member(link)), unless(member(own))"
        member = f"memberExpr({inner}, hasObjectExpression(lvalue{depth}))"
        array = f"expr(hasType(hasCanonicalType(arrayType())), lvalue{depth})"
        element = f"arraySubscriptExpr(hasBase(implicitCastExpr(hasSourceExpression({array}))))"
        commands.append(
            f"let lvalue{depth + 1} ignoringParenImpCasts(expr(eachOf(field, {member}, {element})))"
        )
    lvalue = f"lvalue{MAX_MEMBER_DEPTH}"
    is_hash_macro = ", ".join(f'isExpandedFromMacro("{name}")' for name in HASH_MACROS)
    assignment = f"isAssignmentOperator(), unless(anyOf({is_hash_macro}))"
    commands.append(f"match binaryOperator({assignment}, hasLHS({lvalue}))")
    commands.append(f'match unaryOperator(hasAnyOperatorName("++", "--"), hasUnaryOperand({lvalue}))')
    return commands


def parse_writes(output: str) -> Iterator[Write]:
    """Parses the output of the query. Skips unnamed structs, for which the enclosing struct is reported."""
    for match in output.split("\nMatch #")[1:]:
        locations = {
            name: (os.path.relpath(path), int(line)) for path, line, name in BINDING_PATTERN.findall(match)
        }
        texts = dict(PRINTED_PATTERN.findall(match))
        if name := STRUCT_NAME_PATTERN.match(texts["struct"]):
            yield Write(*locations["write"], texts["write"], name[1], locations["struct"][0])


def find_writes(path: str, compiler_flags: Sequence[str]) -> list[Write]:
    """Returns the writes in the module of the file at `path`. Exits if the file does not compile."""
    module = Path(path).with_suffix("")
    query = [f"-c={command}" for command in build_query(module)]
    command = ["clang-query-22", *query, path, "--", "-xc", "-w", "-fno-caret-diagnostics", *compiler_flags]
    result = subprocess.run(command, capture_output=True, text=True)
    # clang-query exits with status 0 after a compile error.
    if result.returncode != 0 or "error: " in result.stderr:
        sys.exit(f"{path}: clang-query-22 failed:\n{result.stderr or result.stdout}")
    return [write for write in parse_writes(result.stdout) if Path(write.path).with_suffix("") == module]


def is_violation(write: Write) -> bool:
    return (
        Path(write.path).with_suffix("") != Path(write.struct_path).with_suffix("")
        and write.struct_name not in EXEMPT_STRUCTS
    )


def main() -> int:
    if "--" not in sys.argv:
        sys.exit(__doc__)
    separator_index = sys.argv.index("--")
    compiler_flags = sys.argv[separator_index + 1 :]
    paths = {os.path.relpath(path) for path in sys.argv[1:separator_index]}
    # NAME.h is parsed as part of NAME.c.
    units = [path for path in paths if path.endswith(".c") or str(Path(path).with_suffix(".c")) not in paths]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        results = executor.map(lambda unit: find_writes(unit, compiler_flags), units)
        writes = {write for result in results for write in result}
    violations = sorted(filter(is_violation, writes))
    for write in violations:
        print(
            f"{write.path}:{write.line_number}: writes {write.expression}, "
            f"a field of struct {write.struct_name} in {write.struct_path}"
        )
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
