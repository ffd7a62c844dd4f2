.PHONY: bench-dead-sessions
bench-dead-sessions: all
	PATH="$(CURDIR)/.tools/bin:$$PATH" node bench/dead_sessions.mjs $(BUILD)
