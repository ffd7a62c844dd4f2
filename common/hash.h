#pragma once

/* uthash with non-fatal allocation failures: the item is not added, and its handle has `tbl` nullptr. */
#define HASH_NONFATAL_OOM 1 /* a macro, since uthash.h tests it with #if */
#include <uthash.h>
