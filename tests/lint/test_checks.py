"""Tests layers.py and fields.py on small source trees."""

import os
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent


def run_check(script: str, files: dict[str, str]) -> tuple[int, str]:
    """Runs `script` on `files`, which maps paths to contents. Returns its exit status and its output."""
    with tempfile.TemporaryDirectory() as directory:
        for path, content in files.items():
            Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, path).write_text(content + "\n")
        arguments = [*files, "--", "-I.", "-std=gnu23"]
        if script == "layers.py":
            arguments = [".", *files]
            for path in (path for path in files if path.endswith(".c")):
                command = [*shlex.split(os.environ.get("CC", "cc")), "-I.", "-c", path, "-o", path[:-1] + "o"]
                subprocess.run(command, cwd=directory, check=True)
        command = [sys.executable, str(SCRIPT_DIRECTORY / script), *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr


def define_function(name: str, callee: str | None = None) -> str:
    """Returns C code that defines the function `name`, which calls `callee` if that is given."""
    return (
        f"void {callee}(void); void {name}(void) {{ {callee}(); }}" if callee else f"void {name}(void) {{}}"
    )


class LayersTest(unittest.TestCase):
    def assert_violation(self, files: dict[str, str], expected: str) -> None:
        status, output = run_check("layers.py", files)
        self.assertEqual((status, len(output.splitlines())), (1, 1), output)
        self.assertIn(expected, output)

    def test_accepts_downward_dependencies(self) -> None:
        files = {
            "broker/main.c": define_function("start", "filter"),
            "broker/proxy/filters/a.c": '#include "a.h"\n' + define_function("filter", "send"),
            "broker/proxy/filters/a.h": '#include "broker/pool/policy.h"',
            "broker/pool/policy.h": "#include <stddef.h>",
            "broker/pool/policy.c": "enum { MODE_SHARED };" + define_function("send", "append"),
            "client/cli/main.c": define_function("run", "send"),
            "client/lib/a.c": define_function("send", "append"),
            "common/a.c": "enum { MODE_SHARED };" + define_function("append"),
        }
        self.assertEqual(run_check("layers.py", files), (0, ""))

    def test_rejects_cycle_through_a_table(self) -> None:
        files = {
            "common/a.c": define_function("a", "b"),
            "common/b.c": define_function("b", "c"),
            "common/c.c": "void a(void); void (*table[])(void) = { a };" + define_function("c"),
        }
        self.assert_violation(files, "common/a.c -> common/b.c (b) -> common/c.c (c) -> common/a.c (a)")

    def test_rejects_forbidden_references_and_includes(self) -> None:
        for source, target, reason in (
            ("broker/pool/a", "broker/proxy/b", "layer broker/pool must not depend on layer broker/proxy"),
            ("broker/frontend/http/a", "broker/b", "layer broker/frontend must not depend on layer broker"),
            ("common/a", "client/lib/b", "layer common must not depend on layer client/lib"),
            ("client/cli/a", "broker/mcp/b", "layer client/cli must not depend on layer broker/mcp"),
            ("broker/a", "client/lib/b", "layer broker must not depend on layer client/lib"),
            ("broker/proxy/filters/a", "broker/proxy/filters/b", "must not depend on another filter"),
        ):
            with self.subTest(source=source, target=target):
                files = {f"{source}.c": define_function("a", "b"), f"{target}.c": define_function("b")}
                self.assert_violation(files, reason)
                self.assert_violation({f"{source}.c": f'#include "{target}.h"', f"{target}.h": ""}, reason)

    def test_rejects_mode_outside_policy(self) -> None:
        self.assert_violation(
            {"broker/pool/a.c": "\nenum { MODE_REUSE };"}, "a.c:2: MODE_REUSE is allowed only"
        )

    def test_rejects_unknown_directory(self) -> None:
        self.assert_violation({"broker/other/a.c": ""}, "not in LAYER_STACKS")


class FieldsTest(unittest.TestCase):
    HEADER = """
        #include <stddef.h>
        #include <sys/queue.h>
        struct span { int size; };
        struct owned {
                int count, array[2], *pointer;
                struct span span, *span_pointer;
                union { int variant; };
                TAILQ_ENTRY(owned) link;
        };
        TAILQ_HEAD(list, owned);
        #define RESET(object) ((object)->count = 0)
        static inline void reset(struct owned *object) { object->count = 0; }
    """

    def check_statement(self, path: str, statement: str) -> tuple[int, str]:
        source = f'#include "a/owner.h"\nvoid run(struct owned *object, struct list *list) {{ {statement}; }}'
        return run_check("fields.py", {"a/owner.h": self.HEADER, path: source})

    def test_accepts_write_by_owner(self) -> None:
        self.assertEqual(self.check_statement("a/owner.c", "object->count = 1"), (0, ""))

    def test_accepts_reads_plain_data_and_links(self) -> None:
        statement = """
            struct span span; span.size = object->count; object->span_pointer->size++; object->pointer[0] = 1;
            reset(object); TAILQ_INSERT_TAIL(list, object, link)
        """
        self.assertEqual(self.check_statement("a/other.c", statement), (0, ""))

    def test_accepts_write_of_own_embedded_struct(self) -> None:
        files = {
            "a/feature.h": "struct feature { int count; };",
            "a/owner.h": '#include "a/feature.h"\nstruct owned { struct feature feature; };',
        }
        source = '#include "a/owner.h"\nvoid run(struct owned *object) { object->feature.count = 1; }'
        self.assertEqual(run_check("fields.py", {**files, "a/feature.c": source}), (0, ""))
        self.assertEqual(run_check("fields.py", {**files, "a/other.c": source})[0], 1)

    def test_rejects_write_by_other_module(self) -> None:
        for statement in (
            "object->count = 1",
            "object->count |= 1",
            "object->count++",
            "--(*object).count",
            "object->array[1] = 1",
            "object->span.size = 1",
            "object->variant = 1",
            "RESET(object)",
        ):
            with self.subTest(statement=statement):
                status, output = self.check_statement("a/other.c", statement)
                self.assertEqual(status, 1)
                self.assertRegex(
                    output, r"\Aa/other.c:2: writes .*, a field of struct owned in a/owner.h\n\Z"
                )

    def test_rejects_write_by_header_of_same_name(self) -> None:
        self.assertEqual(self.check_statement("b/owner.h", "object->count = 1")[0], 1)

    def test_reports_compile_error(self) -> None:
        status, output = self.check_statement("a/other.c", "object->missing = 1")
        self.assertEqual(status, 1)
        self.assertIn("clang-query-22 failed", output)


if __name__ == "__main__":
    unittest.main()
