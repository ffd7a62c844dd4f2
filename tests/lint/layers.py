"""Checks the dependencies between the product's source files.

Usage: layers.py OBJECT_DIRECTORY FILE...

FILE is each *.c and *.h file, relative to the working directory. The object of DIR/NAME.c is
OBJECT_DIRECTORY/DIR/NAME.o. Prints one line for each violation, and exits with status 1 if there is any.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

# Each tuple is one stack of layers, top first. A file may depend on its own layer and on the layers below
# it in a stack. It belongs to the layer with the longest matching path; `broker` has no other subdirectory.
LAYER_STACKS = (
    (
        "broker",
        "broker/frontend",
        "broker/proxy",
        "broker/pool",
        "broker/upstream",
        "broker/process",
        "broker/teardown",
        "broker/config",
        "broker/store",
        "broker/key",
        "broker/base",
        "broker/mcp",
        "common",
    ),
    ("client/cli", "client/lib", "client/include", "common"),
    ("client/examples", "client/lib", "client/include"),
)
INCLUDE_DIRECTORIES = (".", "client/include")
FILTER_DIRECTORY = "broker/proxy/filters/"
# The only paths in broker/ that may name a pool mode. All other code reads the pool's policy.
MODE_PATHS = ("broker/pool/policy.c", "broker/key/", "broker/config/")

INCLUDE_PATTERN = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
MODE_PATTERN = re.compile(r"\bMODE_[A-Z]\w*")

# Maps a source file to each source file that it references, and that to the referenced symbols.
ReferenceGraph = dict[str, dict[str, list[str]]]


def get_layer(path: str) -> str | None:
    """Returns the layer of `path`, or None if LAYER_STACKS does not list its directory."""
    layer = "/".join(Path(path).parent.parts[:2])
    if layer.startswith("common/"):
        return "common"
    return layer if any(layer in stack for stack in LAYER_STACKS) else None


def get_filter_name(path: str) -> str | None:
    """Returns NAME for NAME.c, NAME.h or NAME/* in FILTER_DIRECTORY, and None for any other path."""
    if not path.startswith(FILTER_DIRECTORY):
        return None
    return Path(path).relative_to(FILTER_DIRECTORY).parts[0].split(".")[0]


def check_dependency(source: str, target: str) -> str | None:
    """Returns the reason why `source` must not depend on `target`, or None if it may."""
    source_filter, target_filter = get_filter_name(source), get_filter_name(target)
    if source_filter and target_filter and source_filter != target_filter:
        return "a filter must not depend on another filter"
    source_layer, target_layer = get_layer(source), get_layer(target)
    for stack in LAYER_STACKS:
        if source_layer in stack and target_layer in stack[stack.index(source_layer) :]:
            return None
    return f"layer {source_layer} must not depend on layer {target_layer}"


def read_references(object_directory: Path, sources: Sequence[str]) -> ReferenceGraph:
    """Resolves the undefined symbols of each source's object against the objects of the other sources."""
    source_by_object = {str(object_directory / Path(source).with_suffix(".o")): source for source in sources}
    command = ["nm", "--portability", "--print-file-name", "--extern-only", *source_by_object]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    definitions: dict[str, list[str]] = defaultdict(list)
    references: list[tuple[str, str]] = []
    for line in output.splitlines():
        object_path, _, entry = line.rpartition(": ")
        symbol, symbol_type = entry.split()[:2]
        if symbol_type in "Uvw":
            references.append((source_by_object[object_path], symbol))
        else:
            definitions[symbol].append(source_by_object[object_path])

    graph: ReferenceGraph = {source: defaultdict(list) for source in sources}
    for source, symbol in references:
        # The broker and the client are linked separately, so both may define the same symbol.
        targets = definitions[symbol]
        local_targets = [target for target in targets if Path(target).parts[0] == Path(source).parts[0]]
        for target in local_targets or targets:
            graph[source][target].append(symbol)
    return graph


def find_shortest_cycle(graph: ReferenceGraph, start: str) -> list[str] | None:
    """Returns the shortest path from `start` back to `start`, with both ends, or None if there is none."""
    paths = deque([[start]])
    visited = set()
    while paths:
        path = paths.popleft()
        for target in sorted(graph[path[-1]]):
            if target == start:
                return [*path, target]
            if target not in visited:
                visited.add(target)
                paths.append([*path, target])
    return None


def check_cycles(graph: ReferenceGraph) -> Iterator[str]:
    """Reports enough cycles to cover each file that is part of one."""
    reported: set[str] = set()
    for start in sorted(graph):
        if start not in reported and (cycle := find_shortest_cycle(graph, start)):
            reported.update(cycle)
            edges = zip(cycle, cycle[1:], strict=False)
            steps = (f"{target} ({', '.join(graph[source][target])})" for source, target in edges)
            yield f"{start}: reference cycle: {' -> '.join([start, *steps])}"


def check_references(graph: ReferenceGraph) -> Iterator[str]:
    for source, targets in sorted(graph.items()):
        for target, symbols in sorted(targets.items()):
            if reason := check_dependency(source, target):
                yield f"{source}: references {', '.join(symbols)} in {target}: {reason}"


def resolve_include(source: str, name: str) -> str | None:
    """Returns the path of the header that `source` includes as `name`, or None for a system header."""
    for directory in (os.path.dirname(source), *INCLUDE_DIRECTORIES):
        if os.path.isfile(path := os.path.normpath(os.path.join(directory, name))):
            return path
    return None


def check_text(path: str) -> Iterator[str]:
    """Checks the #include directives of the file at `path`, and its uses of MODE_*."""
    is_mode_allowed = not path.startswith("broker/") or path.startswith(MODE_PATHS)
    for line_number, line in enumerate(Path(path).read_text().splitlines(), 1):
        if (include := INCLUDE_PATTERN.match(line)) and (header := resolve_include(path, include[1])):
            if reason := check_dependency(path, header):
                yield f"{path}:{line_number}: includes {header}: {reason}"
        if not is_mode_allowed and (mode := MODE_PATTERN.search(line)):
            yield f"{path}:{line_number}: {mode[0]} is allowed only in {', '.join(MODE_PATHS)}"


def find_violations(object_directory: Path, paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        if get_layer(path):
            yield from check_text(path)
        else:
            yield f"{path}: its directory is not in LAYER_STACKS"
    graph = read_references(object_directory, [path for path in paths if path.endswith(".c")])
    yield from check_references(graph)
    yield from check_cycles(graph)


def main() -> int:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    paths = sys.argv[2:]
    violations = list(find_violations(Path(sys.argv[1]), paths))
    for violation in violations:
        print(violation)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
