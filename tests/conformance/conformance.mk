# `make conformance` runs the official suite on server.mjs: directly, and through the HTTP listener.

.PHONY: conformance
conformance: all
	PATH="$(CURDIR)/.tools/bin:$$PATH" node tests/conformance/run.mjs $(BUILD)
