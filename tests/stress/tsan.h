#pragma once

/*
 * Force-included in ThreadSanitizer builds, which see nothing of Concurrency Kit's inline assembly. It maps
 * ck's loads and stores to atomics, and tells the sanitizer that a grace period follows the sections before
 * it.
 */
#define CK_USE_CC_BUILTINS 1

#include <ck_pr.h>
#include <sanitizer/tsan_interface.h>

#define TSAN_LOAD(source) __atomic_load_n(source, __ATOMIC_ACQUIRE)
#define TSAN_STORE(target, value) __atomic_store_n(target, value, __ATOMIC_RELEASE)

#define ck_pr_md_load_ptr(source) TSAN_LOAD((void *const *)(source))
#define ck_pr_md_load_8 TSAN_LOAD
#define ck_pr_md_load_16 TSAN_LOAD
#define ck_pr_md_load_32 TSAN_LOAD
#define ck_pr_md_load_64 TSAN_LOAD
#define ck_pr_md_load_uint TSAN_LOAD
#define ck_pr_md_store_ptr(target, value) TSAN_STORE((const void **)(target), value)
#define ck_pr_md_store_8 TSAN_STORE
#define ck_pr_md_store_16 TSAN_STORE
#define ck_pr_md_store_32 TSAN_STORE
#define ck_pr_md_store_64 TSAN_STORE
#define ck_pr_md_store_uint TSAN_STORE

#define TSAN_SWAP(target, value) __atomic_exchange_n(target, value, __ATOMIC_SEQ_CST)
#define ck_pr_fas_ptr(target, value) TSAN_SWAP((void **)(target), value)
#define ck_pr_fas_32 TSAN_SWAP
#define ck_pr_fas_uint TSAN_SWAP

#include <ck_epoch.h>

#define ck_epoch_end(record, section) (__tsan_release((record)->global), ck_epoch_end(record, section))
#define ck_epoch_synchronize_wait(epoch, wait, context)                                                      \
        (ck_epoch_synchronize_wait(epoch, wait, context), __tsan_acquire(epoch))
