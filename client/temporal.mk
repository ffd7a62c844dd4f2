# Runs the Temporal example against a Temporal development server. `make setup` installs the Temporal CLI.

TEMPORAL_EXAMPLE := client/examples/temporal

.PHONY: temporal
temporal: export PATH := $(abspath $(BUILD)):$(abspath .tools/bin):$(PATH)
temporal: all
	cd $(TEMPORAL_EXAMPLE) && npm install --no-package-lock --ignore-scripts --no-audit --no-fund && node demo.js
