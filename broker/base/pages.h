#pragma once

#include <sys/mman.h>

#include "common/util.h"

/* Memory management in whole pages, for allocations that malloc() would keep resident. */

/* Returns `size` zeroed bytes, to be released with munmap(), or nullptr. Untouched pages use no memory. */
[[nodiscard]] static inline void *pages_map(size_t size) {
        void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        return memory == MAP_FAILED ? nullptr : memory;
}

/* Releases the whole pages of a heap block to the kernel. Call it before free(), which would keep them. */
static inline void pages_discard(char *block, size_t size) {
        size_t page_size = (size_t)getpagesize(), offset = -(uintptr_t)block % page_size;

        if (size >= offset + page_size)
                madvise(block + offset, (size - offset) / page_size * page_size, MADV_DONTNEED);
}
