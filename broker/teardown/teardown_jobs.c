#include "broker/teardown/teardown_jobs.h"

#include "broker/base/log.h"
#include "broker/teardown/packed_queue.h"

constexpr uint32_t MAX_PERMANENT_FAILURE_ATTEMPTS = 3;
constexpr int64_t SECONDS_PER_DAY = 24 * 60 * 60;

struct open_session {
        UT_hash_handle hh;
        char id[]; /* of `hh.keylen` bytes */
};

TAILQ_HEAD(group_list, teardown_group);

/* The jobs of one kind for one key. */
struct teardown_group {
        struct group_id {
                struct digest key;
                enum teardown_kind kind;
        } id;
        UT_hash_handle hh;
        struct key *key; /* after a restart: a placeholder, or nullptr, until a checkout supplies the key */
        struct span url; /* journal_storable_url() of `key` */
        struct open_session *open_sessions;
        struct packed_queue ready_queue, retry_queue;
        size_t in_flight_count;
        bool is_failing;
        struct group_list *list; /* the round-robin list that contains the group, or nullptr */
        TAILQ_ENTRY(teardown_group) link;
};

static_assert(sizeof(struct group_id) == sizeof(struct digest) + 1, "a hash key must have no padding");

static struct job_store {
        struct teardown_group *groups;
        struct group_list healthy, failing; /* the groups that have a key and a ready job */
        TAILQ_HEAD(, teardown_job) in_flight;
        struct teardown_counts counts;
        size_t expired_count; /* records dropped while loading the journal */
        struct journal journal;
} jobs;

static uint32_t get_unix_time(void) {
        return (uint32_t)time(nullptr);
}

/* The maximum age is lower for --on-stop, because pids and container names are reused. */
static bool is_expired(enum teardown_kind kind, uint32_t created_at) {
        return (int64_t)get_unix_time() - created_at > (kind == TEARDOWN_ON_STOP ? 1 : 7) * SECONDS_PER_DAY;
}

static void append_record(const struct teardown_group *group, enum journal_record_type type,
                          uint32_t created_at, struct span id) {
        struct span url = type == JOURNAL_RECORD_DONE ? SPAN_NONE : group->url;
        struct journal_record record = { type, group->id.kind, group->id.key, created_at, url, id };

        journal_append(&jobs.journal, &record);
}

static struct teardown_group *find_group(struct group_id id, bool should_create) {
        struct teardown_group *group;

        HASH_FIND(hh, jobs.groups, &id, sizeof(id), group);
        if (group || !should_create)
                return group;
        group = calloc(1, sizeof(*group));
        if (!group)
                return nullptr;
        group->id = id;
        packed_queue_init(&group->ready_queue, sizeof(struct teardown_history));
        packed_queue_init(&group->retry_queue, sizeof(struct teardown_history));
        HASH_ADD(hh, jobs.groups, id, sizeof(id), group);
        if (!group->hh.tbl) {
                free(group);
                return nullptr;
        }
        jobs.counts.unresolved_key_count++;
        return group;
}

static void group_free(struct teardown_group *group) {
        struct open_session *session = group->open_sessions;

        HASH_CLEAR(hh, group->open_sessions);
        for (struct open_session *next; session; session = next) {
                next = session->hh.next;
                free(session);
        }
        packed_queue_deinit(&group->ready_queue);
        packed_queue_deinit(&group->retry_queue);
        jobs.counts.unresolved_key_count -= !group->key;
        key_unref(group->key);
        HASH_DEL(jobs.groups, group);
        free(group);
}

/* Moves the group to the tail of `list`, which may be nullptr. */
static void group_set_list(struct teardown_group *group, struct group_list *list) {
        if (group->list)
                TAILQ_REMOVE(group->list, group, link);
        if (list)
                TAILQ_INSERT_TAIL(list, group, link);
        group->list = list;
}

/* Call it after each change. Moves the group to the correct list, and frees it if it is empty. */
static void group_update_state(struct teardown_group *group) {
        struct group_list *list = nullptr;

        if (group->key && group->ready_queue.count)
                list = group->is_failing ? &jobs.failing : &jobs.healthy;
        if (list != group->list)
                group_set_list(group, list);
        if (!group->open_sessions && !group->ready_queue.count && !group->retry_queue.count &&
            !group->in_flight_count)
                group_free(group);
}

static void group_set_key(struct teardown_group *group, struct key *key) {
        if (group->key == key)
                return;
        if (!group->key) {
                jobs.counts.unresolved_key_count--;
                jobs.counts.pending_count += group->ready_queue.count;
        }
        key_unref(group->key);
        group->key = key_ref(key);
        group->url = group->id.kind == TEARDOWN_DELETE ? journal_storable_url(key->spec) : SPAN_NONE;
}

static int group_push_job(struct teardown_group *group, uint32_t created_at, struct span id) {
        int r = packed_queue_push(&group->ready_queue, &(struct teardown_history){ created_at, 0 }, id);

        if (r == 0 && group->key)
                jobs.counts.pending_count++;
        return r;
}

static int group_register_session(struct teardown_group *group, struct span id) {
        struct open_session *session = malloc(sizeof(*session) + id.size);

        if (!session)
                return -ENOMEM;
        memcpy(session->id, id.data, id.size);
        HASH_ADD_KEYPTR(hh, group->open_sessions, session->id, id.size, session);
        if (!session->hh.tbl) {
                free(session);
                return -ENOMEM;
        }
        append_record(group, JOURNAL_RECORD_OPEN, get_unix_time(), id);
        return 0;
}

static void group_unregister_session(struct teardown_group *group, struct span id) {
        struct open_session *session;

        HASH_FIND(hh, group->open_sessions, id.data, id.size, session);
        if (session) {
                HASH_DEL(group->open_sessions, session);
                free(session);
                append_record(group, JOURNAL_RECORD_DONE, 0, id);
        }
}

int teardown_jobs_apply(enum teardown_operation operation, enum teardown_kind kind, struct key *key,
                        struct span id) {
        bool should_create = operation == TEARDOWN_ADD || operation == TEARDOWN_REGISTER;
        struct teardown_group *group = find_group((struct group_id){ key->digest, kind }, should_create);
        int r = 0;

        if (!group)
                return should_create ? -ENOMEM : 0;
        if (operation == TEARDOWN_UNREGISTER)
                group_unregister_session(group, id);
        else
                group_set_key(group, key);

        if (operation == TEARDOWN_REGISTER)
                r = group_register_session(group, id);
        if (operation == TEARDOWN_ADD)
                r = group_push_job(group, get_unix_time(), id);
        if (operation == TEARDOWN_ADD && r == 0) {
                /* In this order, the journal contains `id` wherever it is truncated. */
                append_record(group, JOURNAL_RECORD_PENDING, get_unix_time(), id);
                group_unregister_session(group, id);
        }
        group_update_state(group);
        return r;
}

bool teardown_jobs_dequeue(struct teardown_job *job) {
        struct teardown_group *group = TAILQ_FIRST(&jobs.healthy) ?: TAILQ_FIRST(&jobs.failing);

        if (!group || !buffer_assign(&job->id, packed_queue_peek(&group->ready_queue, &job->history)))
                return false;
        packed_queue_pop(&group->ready_queue);
        job->group = group;
        job->kind = group->id.kind;
        job->key = key_ref(group->key);
        TAILQ_INSERT_TAIL(&jobs.in_flight, job, link);
        group->in_flight_count++;
        group_set_list(group, nullptr);
        group_update_state(group);
        return true;
}

static bool queue_retry(struct teardown_job *job, bool is_permanent_failure) {
        job->history.failure_count++;
        return !is_expired(job->kind, job->history.created_at) &&
               !(is_permanent_failure && job->history.failure_count >= MAX_PERMANENT_FAILURE_ATTEMPTS) &&
               packed_queue_push(&job->group->retry_queue, &job->history, buffer_to_span(&job->id)) == 0;
}

void teardown_jobs_complete(struct teardown_job *job, const char *error_message, bool is_permanent_failure) {
        struct teardown_group *group = job->group;

        TAILQ_REMOVE(&jobs.in_flight, job, link);
        group->in_flight_count--;
        group->is_failing = error_message != nullptr;
        if (error_message && queue_retry(job, is_permanent_failure)) {
                jobs.counts.retry_count++;
        } else {
                if (error_message)
                        log_warning(job->key->name, "dropped a teardown job: %s", error_message);
                append_record(group, JOURNAL_RECORD_DONE, 0, buffer_to_span(&job->id));
                jobs.counts.pending_count--;
        }
        group_update_state(group);
}

void teardown_jobs_retry(void) {
        struct teardown_group *group, *next;

        HASH_ITER(hh, jobs.groups, group, next) {
                packed_queue_concat(&group->ready_queue, &group->retry_queue);
                group_update_state(group);
        }
        jobs.counts.retry_count = 0;
}

struct teardown_counts teardown_jobs_get_counts(void) {
        return jobs.counts;
}

static void append_job_record(void *group, const void *header, struct span id) {
        struct teardown_history history;

        memcpy(&history, header, sizeof(history));
        append_record(group, JOURNAL_RECORD_PENDING, history.created_at, id);
}

static void append_all_records(void) {
        const struct teardown_job *job;

        TAILQ_FOREACH(job, &jobs.in_flight, link)
                append_job_record(job->group, &job->history, buffer_to_span(&job->id));
        for (struct teardown_group *group = jobs.groups; group; group = group->hh.next) {
                for (struct open_session *session = group->open_sessions; session; session = session->hh.next)
                        append_record(group, JOURNAL_RECORD_OPEN, get_unix_time(),
                                      (struct span){ session->id, session->hh.keylen });
                packed_queue_visit(&group->ready_queue, append_job_record, group);
                packed_queue_visit(&group->retry_queue, append_job_record, group);
        }
}

/* The journal stores a URL only if the DELETE needs nothing else, so a key with only that URL suffices. */
static int group_set_placeholder_key(struct teardown_group *group, struct span url) {
        CLEANUP(spec_freep) struct spec *spec = nullptr;
        struct key *key;

        if (spec_new(&spec) < 0)
                return -ENOMEM;
        spec->url = strndup(url.data, url.size);
        spec->directory = strdup("/");
        if (!spec->url || !spec->directory || key_intern(&key, spec, nullptr) < 0)
                return -ENOMEM;
        group_set_key(group, key);
        key_unref(key);
        return 0;
}

static int restore_job(void *, const struct journal_record *record) {
        uint32_t created_at = record->type == JOURNAL_RECORD_OPEN ? get_unix_time() : record->created_at;
        bool has_url = record->kind == TEARDOWN_DELETE && record->url.size;

        if (!has_url && is_expired(record->kind, created_at)) {
                jobs.expired_count++;
                return 0;
        }

        struct teardown_group *group = find_group((struct group_id){ record->key, record->kind }, true);
        if (!group)
                return -ENOMEM;

        int r = has_url && !group->key ? group_set_placeholder_key(group, record->url) : 0;
        if (r == 0)
                r = group_push_job(group, created_at, record->id);
        group_update_state(group);
        return r;
}

int teardown_jobs_open(const struct endpoint *endpoint, const struct loop *loop) {
        jobs = (struct job_store){};
        TAILQ_INIT(&jobs.healthy);
        TAILQ_INIT(&jobs.failing);
        TAILQ_INIT(&jobs.in_flight);

        int r = journal_open(&jobs.journal, endpoint, loop, restore_job, append_all_records);
        if (r < 0)
                teardown_jobs_close();
        else if (jobs.expired_count)
                log_warning(nullptr, "dropped %zu expired teardown jobs: no checkout supplied their pool key",
                            jobs.expired_count);
        return r;
}

void teardown_jobs_flush(void) {
        journal_flush(&jobs.journal);
}

void teardown_jobs_close(void) {
        journal_close(&jobs.journal);
        while (jobs.groups)
                group_free(jobs.groups);
}
