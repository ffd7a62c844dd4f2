#include "common/process_settings.h"

#include <string.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#define OOM_SCORE_ADJ_PATH "/proc/self/oom_score_adj"
constexpr uint32_t PERSONALITY_QUERY = 0xffffffff;

/* From <linux/ioprio.h>, which kernels before 5.15 do not install. */
constexpr int IOPRIO_WHO_PROCESS = 1;
constexpr int IOPRIO_CLASS_SHIFT = 13;

#define OFFSET(field) offsetof(struct process_settings, field)

static const struct {
        char name[20];
        size_t offset;
        size_t size;
} fields[PROCESS_SETTING_COUNT] = {
        [SETTING_CPU_AFFINITY] = { "CPU affinity", OFFSET(cpu_affinity), sizeof(cpu_set_t) },
        [SETTING_SCHEDULING_POLICY] = { "scheduling policy", OFFSET(scheduling_policy),
                                        2 * sizeof(uint32_t) },
        [SETTING_IO_PRIORITY] = { "I/O priority", OFFSET(io_priority), sizeof(uint32_t) },
        [SETTING_TIMER_SLACK] = { "timer slack", OFFSET(timer_slack), sizeof(uint64_t) },
        [SETTING_PERSONALITY] = { "personality", OFFSET(personality), sizeof(uint32_t) },
        [SETTING_OOM_SCORE_ADJ] = { "oom_score_adj", OFFSET(oom_score_adj), sizeof(int32_t) },
};

const char *process_settings_get_name(enum process_setting setting) {
        return fields[setting].name;
}

bool process_settings_differ(const struct process_settings *a, const struct process_settings *b,
                             enum process_setting setting) {
        size_t offset = fields[setting].offset;

        return memcmp((const char *)a + offset, (const char *)b + offset, fields[setting].size) != 0;
}

static void read_scheduling_policy(struct process_settings *settings) {
        int policy = sched_getscheduler(0), base_policy = policy & ~SCHED_RESET_ON_FORK;
        struct sched_param parameters;

        if (policy < 0 || sched_getparam(0, &parameters) < 0)
                return;
        /* SCHED_RESET_ON_FORK gives the child of a real-time thread the default policy. */
        if (policy != base_policy && base_policy != SCHED_BATCH && base_policy != SCHED_IDLE)
                return;
        settings->scheduling_policy = (uint32_t)base_policy;
        settings->scheduling_priority = (uint32_t)parameters.sched_priority;
}

static int32_t read_oom_score_adj(void) {
        CLEANUP(fd_closep) int fd = open(OOM_SCORE_ADJ_PATH, O_RDONLY | O_CLOEXEC);
        char text[16] = {};

        return fd >= 0 && read(fd, text, sizeof(text) - 1) > 0 ? (int32_t)strtol(text, nullptr, 10) : 0;
}

void process_settings_read(struct process_settings *settings) {
        long io_priority = syscall(SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0);
        long timer_slack = syscall(SYS_prctl, PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L);
        int persona = personality(PERSONALITY_QUERY);

        *settings = PROCESS_SETTINGS_DEFAULT;
        if (sched_getaffinity(0, sizeof(settings->cpu_affinity), &settings->cpu_affinity) < 0)
                CPU_ZERO(&settings->cpu_affinity);
        read_scheduling_policy(settings);
        /* Some kernels report a level without a class, which ioprio_set() rejects. */
        if (io_priority >= 1 << IOPRIO_CLASS_SHIFT)
                settings->io_priority = (uint32_t)io_priority;
        if (timer_slack > 0)
                settings->timer_slack = (uint64_t)timer_slack;
        settings->personality = (uint32_t)MAX(persona, 0);
        settings->oom_score_adj = read_oom_score_adj();
}

static int write_oom_score_adj(int32_t value) {
        CLEANUP(fd_closep) int fd = open(OOM_SCORE_ADJ_PATH, O_WRONLY | O_CLOEXEC);
        char text[16];
        int size = snprintf(text, sizeof(text), "%d", value);

        return fd < 0 || write(fd, text, (size_t)size) < 0 ? -errno : 0;
}

/* Negative on failure, with errno set. */
static long apply_setting(const struct process_settings *settings, enum process_setting setting) {
        const struct sched_param parameters = { .sched_priority = (int)settings->scheduling_priority };

        switch (setting) {
        case SETTING_CPU_AFFINITY:
                cpu_set_t mask = settings->cpu_affinity;
                if (CPU_COUNT(&mask) == 0)
                        memset(&mask, 0xff, sizeof(mask));
                return sched_setaffinity(0, sizeof(mask), &mask);
        case SETTING_SCHEDULING_POLICY:
                return sched_setscheduler(0, (int)settings->scheduling_policy, &parameters);
        case SETTING_IO_PRIORITY:
                return syscall(SYS_ioprio_set, IOPRIO_WHO_PROCESS, 0, settings->io_priority);
        case SETTING_TIMER_SLACK:
                return prctl(PR_SET_TIMERSLACK, (unsigned long)settings->timer_slack, 0L, 0L, 0L);
        case SETTING_PERSONALITY:
                return personality(settings->personality);
        default:
                return write_oom_score_adj(settings->oom_score_adj);
        }
}

int process_settings_apply_one(const struct process_settings *settings, enum process_setting setting) {
        return apply_setting(settings, setting) < 0 ? -errno : 0;
}

void process_settings_apply(const struct process_settings *settings) {
        struct process_settings current;

        if (!settings->is_present)
                return;
        process_settings_read(&current);
        for (enum process_setting setting = 0; setting < PROCESS_SETTING_COUNT; setting++)
                if (process_settings_differ(settings, &current, setting))
                        process_settings_apply_one(settings, setting);
}
