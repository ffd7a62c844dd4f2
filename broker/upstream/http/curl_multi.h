#pragma once

#include <curl/curl.h>

#include "broker/base/loop.h"

/* Runs libcurl's multi interface on the thread's loop. Each thread has its own handle and connections. */

struct multi_job {
        CURL *easy;
        void (*on_done)(struct multi_job *job, CURLcode result); /* must not call the functions below */
};

/* Sets `job->easy` to a handle with default options. Returns false if out of memory. */
[[nodiscard]] bool multi_acquire_handle(struct loop *loop, struct multi_job *job);
[[nodiscard]] bool multi_start_job(struct multi_job *job);
void multi_release_handle(struct multi_job *job); /* aborts a running job; accepts one with no handle */

void multi_close(void); /* closes this thread's connections; the next job creates a new multi handle */
