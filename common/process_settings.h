#pragma once

#include <sched.h>

#include "common/util.h"

enum process_setting {
        SETTING_CPU_AFFINITY,
        SETTING_SCHEDULING_POLICY, /* with its priority */
        SETTING_IO_PRIORITY,
        SETTING_TIMER_SLACK,
        SETTING_PERSONALITY,
        SETTING_OOM_SCORE_ADJ, /* of the whole process; the others are of one thread */
        PROCESS_SETTING_COUNT,
};

/* Attributes that a child inherits, besides umask, nice value and limits. Hashed, so it has no padding. */
struct process_settings {
        cpu_set_t cpu_affinity; /* empty means every CPU */
        uint64_t timer_slack;   /* in nanoseconds */
        uint32_t scheduling_policy;
        uint32_t scheduling_priority;
        uint32_t io_priority; /* in the format of ioprio_set() */
        uint32_t personality;
        int32_t oom_score_adj;
        uint32_t is_present; /* 0 if the client sent none, which leaves the broker's in effect */
};

static_assert(sizeof(struct process_settings) == sizeof(cpu_set_t) + 32, "the struct must have no padding");

/* The kernel's defaults. */
#define PROCESS_SETTINGS_DEFAULT                                                                             \
        ((struct process_settings){ .timer_slack = 50 * MICROSECOND, .is_present = 1 })

/* Reads what a child of the calling thread would inherit. An unreadable setting gets its default. */
void process_settings_read(struct process_settings *settings);

/* Applies one setting to the calling thread. Returns 0 or -errno. Safe after fork(). */
int process_settings_apply_one(const struct process_settings *settings, enum process_setting setting);

/* Applies each setting that differs from the current one, and ignores failures. */
void process_settings_apply(const struct process_settings *settings);

bool process_settings_differ(const struct process_settings *a, const struct process_settings *b,
                             enum process_setting setting);
const char *process_settings_get_name(enum process_setting setting); /* for messages */
