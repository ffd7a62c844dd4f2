#include "broker/store/store.h"

#include "broker/base/pages.h"

/* Retired records are recycled in batches, so that store_retire() seldom wakes the reclaimer. */
constexpr unsigned RECYCLE_BATCH_SIZE = 256;

#define MAKE_TABLE(segment, header, array)                                                                   \
        ((struct table){ &(segment)->header, (char *)(segment)->array, sizeof((segment)->array[0]),          \
                         ARRAY_SIZE((segment)->array) })

/* The seals make this mapping the only way to write the segment. */
static int map_segment(struct store *store) {
        constexpr int seals = F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
        constexpr size_t size = sizeof(struct segment);

        store->fd = memfd_create("mcpool-segment", MFD_CLOEXEC | MFD_ALLOW_SEALING);
        if (store->fd < 0 || ftruncate(store->fd, size) < 0)
                return -errno;

        void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, store->fd, 0);
        if (memory == MAP_FAILED)
                return -errno;
        store->segment = memory;
        return fcntl(store->fd, F_ADD_SEALS, seals) < 0 ? -errno : 0;
}

static void init_segment(struct store *store, unsigned worker_count, uint32_t max_sessions) {
        struct segment *segment = store->segment;

        segment->magic = SEGMENT_MAGIC;
        segment->version = SEGMENT_VERSION;
        segment->broker_pid = (uint32_t)getpid();
        segment->created_at = get_monotonic_time();
        segment->worker_count = worker_count;
        segment->max_sessions = max_sessions;
        store->clients = MAKE_TABLE(segment, client_table, clients);
        store->pools = MAKE_TABLE(segment, pool_table, pools);
        store->sessions = MAKE_TABLE(segment, session_table, sessions);
        store->leases = MAKE_TABLE(segment, lease_table, leases);
}

int store_new(struct store **out, struct loop *const *loops, unsigned worker_count, uint32_t max_sessions) {
        /* Mapped, so that the epoch records are aligned and only the used pages are resident. */
        struct store *store = pages_map(sizeof(*store));
        if (!store)
                return -errno;

        int r = map_segment(store);
        if (r == 0) {
                init_segment(store, worker_count, max_sessions);
                ck_epoch_init(&store->epoch);
                for (unsigned i = 0; i < worker_count; i++) {
                        store->workers[i] =
                                (struct store_worker){ .store = store, .loop = loops[i], .index = i };
                        store->workers[i].counters = &store->segment->counters[i];
                        ck_epoch_register(&store->epoch, &store->workers[i].epoch, nullptr);
                }
                r = reclaimer_start(store);
        }
        *out = r < 0 ? store_free(store) : store;
        return r;
}

struct store *store_free(struct store *store) {
        if (!store)
                return nullptr;
        reclaimer_stop(store);
        if (store->segment)
                munmap(store->segment, sizeof(*store->segment));
        fd_close(store->fd);
        munmap(store, sizeof(*store));
        return nullptr;
}

uint32_t store_allocate(struct store *store, struct table *table, unsigned worker) {
        uint32_t index = table_allocate(table, worker);

        if (index == 0)
                reclaimer_wake(&store->reclaimer);
        return index;
}

void store_retire(struct store *store, struct table *table, uint32_t index) {
        table_retire(table, index);
        if (ck_pr_faa_uint(&store->retired_count, 1) % RECYCLE_BATCH_SIZE == RECYCLE_BATCH_SIZE - 1)
                reclaimer_wake(&store->reclaimer);
}

int store_register_client(struct store *store, pid_t pid, pid_t host_pid, struct client_id *out) {
        uint32_t index = store_allocate(store, &store->clients, 0);

        if (index == 0)
                return -ENOSPC;

        struct shared_client *client = &store->segment->clients[index];
        client->created_at = get_monotonic_time();
        client->pid = (uint32_t)pid;
        client->host_pid = (uint32_t)host_pid;
        table_publish(&store->clients, index, 0, RECORD_LIVE);
        *out = (struct client_id){ index,
                                   state_word_get_generation(table_get_state_word(&store->clients, index)) };
        return 0;
}

void store_mark_dead(struct store *store, struct client_id client) {
        table_mark_dead(&store->clients, client.index, client.generation);
}

bool store_is_alive(const struct store *store, struct client_id client) {
        return ck_pr_load_64(&store->segment->clients[client.index].record.state_word) ==
               state_word_make(client.generation, 0, RECORD_LIVE);
}
