.PHONY: setup setup-all demo

setup:
	tests/setup.sh

setup-all:
	tests/setup.sh --all

demo: all
	@tests/demo.sh $(BUILD)

# In `make -j setup test`, compilation must wait until the headers are installed.
ifneq ($(filter setup setup-all,$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif
