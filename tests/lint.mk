# `make lint` checks all C, shell, JavaScript and Python. `make lint-c FILES='a.c b.c'` checks only those files.

list_files = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))
FILES ?= $(call list_files,'*.c' '*.h')
SHELL_FILES = $(sort $(call list_files,'*.sh' '*.bash') \
	$(shell git grep -lE --untracked '^.!/(usr/)?bin/(env )?(ba)?sh$$'))

.PHONY: lint lint-c lint-format lint-shell lint-js lint-python lint-layers lint-fields lint-self-test lint-header
lint: lint-format lint-shell lint-js lint-python lint-header lint-self-test lint-layers lint-fields lint-c

lint-format:
	@clang-format-22 --dry-run --Werror $(FILES)

lint-c: lint-format
	@printf '%s\n' $(filter %.c,$(FILES)) | xargs -P "$$(nproc)" -I {} clang-tidy-22 --quiet {} -- \
		$(PROJECT_CPPFLAGS) $(TEST_CPPFLAGS) -std=gnu23 -fno-caret-diagnostics $(WARNINGS)

PRODUCT_PATTERNS := broker/% client/% common/%
PRODUCT_FILES = $(filter $(PRODUCT_PATTERNS),$(call list_files,'*.c' '*.h'))

# Checks the order of layers, and that no source files reference each other in a cycle.
lint-layers: $(call objects,$(filter %.c,$(PRODUCT_FILES)))
	@python3 tests/lint/layers.py $(BUILD)/obj $(PRODUCT_FILES)

# Checks that only a struct's own module writes its fields.
lint-fields:
	@python3 tests/lint/fields.py $(filter $(PRODUCT_PATTERNS),$(FILES)) -- $(PROJECT_CPPFLAGS) -std=gnu23

# Tests that lint-layers and lint-fields detect violations.
lint-self-test:
	CC='$(CC)' python3 tests/lint/test_checks.py --quiet

# Programs that use the library may be written in C99 or C++.
check_public_files = $(1) -pedantic-errors -Wall -Wextra -Wundef -Werror -fsyntax-only -Iclient/include \
	client/include/mcpool.h client/examples/*.c

lint-header:
	$(call check_public_files,$(CC) -xc -std=c99 -Wstrict-prototypes)
	$(call check_public_files,$(CXX) -xc++ -std=c++11)
	$(call check_public_files,$(CXX) -xc++ -std=c++23)

lint-shell:
	shellcheck $(SHELL_FILES)

lint-js:
	PATH="$(CURDIR)/.tools/bin:$$PATH" tests/node_modules/.bin/eslint --config tests/eslint.config.js \
		$(call list_files,'*.js' '*.mjs' '*.cjs')

lint-python:
	.tools/bin/ruff check --no-cache --select E,F,W,B,I,UP --line-length 110 .
	.tools/bin/ruff format --no-cache --check --line-length 110 .
	.tools/envs/mypy/bin/mypy --strict --cache-dir=$(BUILD)/mypy --ignore-missing-imports \
		tests/lint tests/interop/schema
