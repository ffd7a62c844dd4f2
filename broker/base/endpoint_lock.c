#include "broker/base/endpoint_lock.h"

#include <pthread.h>
#include <sys/file.h>

static struct {
        pthread_mutex_t mutex; /* the main thread writes under it; other threads read under it */
        struct endpoint endpoint;
        int fd;
} lock = { .mutex = PTHREAD_MUTEX_INITIALIZER, .fd = -1 };

static void set_lock_fd(int fd, const struct endpoint *endpoint) {
        pthread_mutex_lock(&lock.mutex);
        fd_close(lock.fd);
        lock.fd = fd;
        lock.endpoint = *endpoint;
        pthread_mutex_unlock(&lock.mutex);
}

int endpoint_lock_acquire(const struct endpoint *endpoint) {
        if (endpoint_matches_fd(endpoint, ENDPOINT_LOCK, lock.fd))
                return 0;

        int fd = endpoint_open(endpoint, ENDPOINT_LOCK, O_RDWR | O_CREAT);
        if (fd < 0)
                return fd;
        if (flock(fd, LOCK_EX | LOCK_NB) == 0) {
                set_lock_fd(fd, endpoint);
                return 0;
        }

        /* Clients test for a broker by taking a shared lock briefly. Only a broker's lock is exclusive. */
        int r = -errno;
        if (r == -EWOULDBLOCK)
                r = flock(fd, LOCK_SH | LOCK_NB) == 0 ? -EAGAIN : -EBUSY;
        close(fd);
        return r;
}

void endpoint_lock_release(void) {
        set_lock_fd(-1, &(struct endpoint){});
}

bool endpoint_lock_is_lost(void) {
        pthread_mutex_lock(&lock.mutex);
        bool is_lost = lock.fd >= 0 && !endpoint_matches_fd(&lock.endpoint, ENDPOINT_LOCK, lock.fd);
        pthread_mutex_unlock(&lock.mutex);
        return is_lost;
}
