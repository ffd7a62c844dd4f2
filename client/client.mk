# libmcpool, static and shared, and its example.

OBJCOPY ?= objcopy
SHARED_LIBRARY := $(BUILD)/libmcpool.so.$(VERSION)
SHARED_LINKS := $(BUILD)/libmcpool.so.$(SOVERSION) $(BUILD)/libmcpool.so

all: $(BUILD)/libmcpool.a $(SHARED_LINKS) example

# A single object that includes the required parts of common/. Only the public symbols stay global.
$(BUILD)/obj/libmcpool.o: $(LIBRARY_OBJECTS) $(BUILD)/obj/common.a
	$(CC) -r -nostdlib $^ -o $@.unlocalized
	$(OBJCOPY) --localize-hidden $@.unlocalized $@

$(BUILD)/libmcpool.a: $(BUILD)/obj/libmcpool.o
	$(RM) $@
	$(AR) qcs $@ $^

$(SHARED_LIBRARY): $(BUILD)/obj/libmcpool.o
	$(LINK) -shared -Wl,-soname,libmcpool.so.$(SOVERSION) $^ $(call libs,$(MSGPACK)) -o $@

$(SHARED_LINKS): $(SHARED_LIBRARY)
	ln -sf $(<F) $@

.PHONY: example
example: $(BUILD)/call-tool

$(BUILD)/call-tool: $(call objects,client/examples/call_tool.c) $(BUILD)/libmcpool.a
	$(LINK) $^ $(call libs,$(MSGPACK)) -o $@
