# `make schema-check SCHEMA_DIR=DIR` checks the broker against the MCP specification's own files:
# DIR/REVISION/schema.json, and the examples of revision 2026-07-28. It requires Python's jsonschema.

.PHONY: schema-check
schema-check: all $(BUILD)/tests/fixtures/scripted_server
	$(if $(SCHEMA_DIR),,$(error Set SCHEMA_DIR to the schema directory of the MCP specification))
	PATH="$(CURDIR)/.tools/bin:/usr/bin:$$PATH" python3 -B tests/interop/schema/check.py $(BUILD) '$(SCHEMA_DIR)'
