#include "broker/store/scope_file.h"

#include <pthread.h>
#include <sys/mman.h>

constexpr uint32_t FORMAT_VERSION = 1;
constexpr size_t BUCKET_COUNT = 65536;
constexpr size_t PROBE_LENGTH = 128; /* an entry is fewer than this many indexes after its name's bucket */

struct entry {
        struct scope_id id;
        uint32_t broker_generation; /* of the writer; 0 if the entry is unused */
        enum close_reason reason;   /* of the loss */
        uint64_t loss_sequence;     /* `loss_count` after the loss; 0 while the session is live */
};

struct contents {
        uint32_t version;
        uint32_t broker_generation; /* incremented by each broker that opens the file */
        uint64_t loss_count;
        struct entry entries[BUCKET_COUNT + PROBE_LENGTH];
};

static_assert(sizeof(struct entry) == 48 && offsetof(struct contents, entries) == 16, "format changed");

struct scope_file {
        pthread_mutex_t lock;
        struct contents *contents;
        uint32_t broker_generation; /* of this broker; another may increment the one in `contents` */
        struct stat inode;          /* of the mapped file */
};

struct scope_id scope_id_compute(const struct digest *identity, const char *name) {
        struct scope_id id;

        memcpy(id.name, digest_compute(span_from_string(name)).bytes, sizeof(id.name));
        memcpy(id.key, identity->bytes, sizeof(id.key));
        return id;
}

static int map_contents(struct scope_file *file, const struct endpoint *endpoint) {
        CLEANUP(fd_closep) int fd = endpoint_open(endpoint, ENDPOINT_SCOPES, O_RDWR | O_CREAT);
        uint32_t version = 0;

        if (fd < 0)
                return fd;
        if (fstat(fd, &file->inode) < 0 || pread(fd, &version, sizeof(version), 0) < 0)
                return -errno;
        if (version > FORMAT_VERSION)
                return -EPROTO;

        /* Allocate the blocks in advance: a store to a hole on a full disk would raise SIGBUS. */
        int error = posix_fallocate(fd, 0, sizeof(struct contents));
        if (error != 0)
                return -error;

        file->contents = mmap(nullptr, sizeof(struct contents), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (file->contents == MAP_FAILED)
                return -errno;
        madvise(file->contents, sizeof(struct contents), MADV_RANDOM);
        return 0;
}

int scope_file_open(struct scope_file **out, const struct endpoint *endpoint, struct buffer *error_message) {
        struct scope_file *file = calloc(1, sizeof(*file));
        int r = file ? map_contents(file, endpoint) : -ENOMEM;

        if (r < 0) {
                buffer_printf(error_message, "cannot use %s: %s",
                              endpoint_get_path(endpoint, ENDPOINT_SCOPES).text,
                              r == -EPROTO ? "its format version is too new" : strerror(-r));
                free(file);
                return r;
        }
        pthread_mutex_init(&file->lock, nullptr);
        file->contents->version = FORMAT_VERSION;
        file->broker_generation = ++file->contents->broker_generation;
        *out = file;
        return 0;
}

struct scope_file *scope_file_free(struct scope_file *file) {
        if (file)
                munmap(file->contents, sizeof(*file->contents));
        free(file);
        return nullptr;
}

static struct entry *get_probe_range(const struct scope_file *file, const struct scope_id *id) {
        return &file->contents->entries[(id->name[0] << 8 | id->name[1]) % BUCKET_COUNT];
}

/* Compares the first `id_size` bytes of `id`: all of it, or only its `name`. */
static struct entry *find_entry(const struct scope_file *file, const struct scope_id *id, size_t id_size) {
        struct entry *range = get_probe_range(file, id);

        for (size_t i = 0; i < PROBE_LENGTH; i++)
                if (range[i].broker_generation && memcmp(&range[i].id, id, id_size) == 0)
                        return &range[i];
        return nullptr;
}

/* Entries are overwritten in this order: unused, lost (oldest first), live under an earlier broker, live. */
static uint64_t get_retention_priority(const struct scope_file *file, const struct entry *entry) {
        if (!entry->broker_generation)
                return 0;
        if (entry->loss_sequence)
                return entry->loss_sequence;
        return entry->broker_generation == file->broker_generation ? UINT64_MAX : UINT64_MAX - 1;
}

static struct entry *find_free_entry(const struct scope_file *file, const struct scope_id *id) {
        struct entry *range = get_probe_range(file, id), *victim = range;

        for (size_t i = 1; i < PROBE_LENGTH; i++)
                if (get_retention_priority(file, &range[i]) < get_retention_priority(file, victim))
                        victim = &range[i];
        return victim;
}

static void store_entry(struct scope_file *file, const struct scope_id *id, bool is_lost,
                        enum close_reason reason) {
        pthread_mutex_lock(&file->lock);
        struct entry *entry = find_entry(file, id, sizeof(*id)) ?: find_free_entry(file, id);
        *entry = (struct entry){ *id, file->broker_generation, reason,
                                 is_lost ? ++file->contents->loss_count : 0 };
        pthread_mutex_unlock(&file->lock);
}

static bool is_entry_lost(const struct scope_file *file, const struct entry *entry) {
        return entry->loss_sequence || entry->broker_generation != file->broker_generation;
}

int scope_file_reopen(struct scope_file *file, const struct endpoint *endpoint,
                      struct buffer *error_message) {
        struct scope_file *replacement = nullptr;

        if (endpoint_matches_inode(endpoint, ENDPOINT_SCOPES, &file->inode))
                return 0;

        int r = scope_file_open(&replacement, endpoint, error_message);
        if (r < 0)
                return r;

        struct contents *old_contents = file->contents;
        pthread_mutex_lock(&file->lock);
        for (size_t i = 0; i < ARRAY_SIZE(old_contents->entries); i++) {
                const struct entry *entry = &old_contents->entries[i];

                if (entry->broker_generation)
                        store_entry(replacement, &entry->id, is_entry_lost(file, entry), entry->reason);
        }
        file->contents = replacement->contents;
        file->broker_generation = replacement->broker_generation;
        file->inode = replacement->inode;
        pthread_mutex_unlock(&file->lock);
        replacement->contents = old_contents;
        scope_file_free(replacement);
        return 0;
}

void scope_file_mark_live(struct scope_file *file, const struct scope_id *id) {
        store_entry(file, id, false, CLOSE_SHUTDOWN);
}

void scope_file_mark_lost(struct scope_file *file, const struct scope_id *id, enum close_reason reason) {
        store_entry(file, id, true, reason);
}

bool scope_file_is_lost(struct scope_file *file, const struct scope_id *id, enum close_reason *reason) {
        pthread_mutex_lock(&file->lock);
        const struct entry *entry = find_entry(file, id, sizeof(*id));
        bool is_lost = entry && is_entry_lost(file, entry);
        if (is_lost)
                *reason = entry->reason;
        pthread_mutex_unlock(&file->lock);
        return is_lost;
}

static unsigned remove_entries(struct scope_file *file, const struct scope_id *id, size_t id_size) {
        unsigned count = 0;

        pthread_mutex_lock(&file->lock);
        for (struct entry *entry; (entry = find_entry(file, id, id_size)); count++)
                entry->broker_generation = 0;
        pthread_mutex_unlock(&file->lock);
        return count;
}

void scope_file_remove(struct scope_file *file, const struct scope_id *id) {
        remove_entries(file, id, sizeof(*id));
}

unsigned scope_file_remove_by_name(struct scope_file *file, struct span name) {
        struct scope_id id = {};

        memcpy(id.name, digest_compute(name).bytes, sizeof(id.name));
        return remove_entries(file, &id, sizeof(id.name));
}
