#include "broker/upstream/http/curl_multi.h"

constexpr size_t MAX_SPARE_HANDLES = 32;
constexpr uint64_t IDLE_TIMEOUT = 30 * SECOND; /* libcurl closes idle connections only while it runs a job */

static thread_local struct {
        struct loop *loop;
        CURLM *multi; /* nullptr until the first job, and after IDLE_TIMEOUT */
        struct timer timeout;
        struct deferred zero_timeout;
        struct timer idle_timer;
        size_t job_count;
        bool has_activity; /* since `idle_timer` was armed */

        CURL *spares[MAX_SPARE_HANDLES]; /* reused, since each caches TLS sessions */
        size_t spare_count;
} state;

static void run_action(curl_socket_t fd, int readiness) {
        const CURLMsg *message;
        int count;

        curl_multi_socket_action(state.multi, fd, readiness, &count);
        while ((message = curl_multi_info_read(state.multi, &count))) {
                struct multi_job *job;

                curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &job);
                job->on_done(job, message->data.result);
        }
}

static void on_ready(evutil_socket_t fd, short what, void *) {
        run_action(fd, (what & EV_READ ? CURL_CSELECT_IN : 0) | (what & EV_WRITE ? CURL_CSELECT_OUT : 0));
}

static void on_timeout(struct timer *) {
        run_action(CURL_SOCKET_TIMEOUT, 0);
}

static void on_zero_timeout(struct deferred *) {
        run_action(CURL_SOCKET_TIMEOUT, 0);
}

static int on_socket_changed(CURL *, curl_socket_t fd, int what, void *, void *old_event) {
        int flags = EV_PERSIST | (what & CURL_POLL_IN ? EV_READ : 0) | (what & CURL_POLL_OUT ? EV_WRITE : 0);
        struct event *event = nullptr;

        if (old_event)
                event_free(old_event);
        if (what != CURL_POLL_REMOVE)
                event = event_new(loop_get_base(state.loop), fd, (short)flags, on_ready, nullptr);
        curl_multi_assign(state.multi, fd, event);

        /* Returning -1 would fail every transfer. After shutdown(), libcurl fails only this connection. */
        if (what != CURL_POLL_REMOVE && (!event || event_add(event, nullptr) < 0)) {
                shutdown(fd, SHUT_RDWR);
                if (event)
                        event_active(event, EV_READ | EV_WRITE, 0);
        }
        return 0;
}

static int on_timer_changed(CURLM *, long milliseconds, void *) {
        if (milliseconds == 0)
                loop_defer(state.loop, &state.zero_timeout, on_zero_timeout);
        timer_arm(&state.timeout, milliseconds > 0 ? (uint64_t)milliseconds * MILLISECOND : TIMEOUT_INFINITE);
        return 0;
}

void multi_close(void) {
        if (!state.multi)
                return;
        while (state.spare_count)
                curl_easy_cleanup(state.spares[--state.spare_count]);
        curl_multi_cleanup(state.multi);
        state.multi = nullptr;
        timer_disarm(&state.timeout);
        timer_disarm(&state.idle_timer);
        loop_cancel_deferred(state.loop, &state.zero_timeout);
}

static void on_idle_timer(struct timer *timer) {
        if (state.job_count)
                return;
        if (state.has_activity)
                timer_arm(timer, IDLE_TIMEOUT);
        else
                multi_close();
        state.has_activity = false;
}

static bool open_multi(struct loop *loop) {
        state.multi = curl_multi_init();
        if (!state.multi)
                return false;
        state.loop = loop;
        timer_init(&state.timeout, loop, on_timeout);
        timer_init(&state.idle_timer, loop, on_idle_timer);
        curl_multi_setopt(state.multi, CURLMOPT_SOCKETFUNCTION, on_socket_changed);
        curl_multi_setopt(state.multi, CURLMOPT_TIMERFUNCTION, on_timer_changed);

        /* The default limit counts open streams too, and would close connections that could be reused. */
        curl_multi_setopt(state.multi, CURLMOPT_MAXCONNECTS, (long)INT_MAX);
        return true;
}

bool multi_acquire_handle(struct loop *loop, struct multi_job *job) {
        if (!state.multi && !open_multi(loop))
                return false;
        job->easy = state.spare_count ? state.spares[--state.spare_count] : curl_easy_init();
        if (!job->easy)
                return false;
        state.job_count++;
        state.has_activity = true;
        return true;
}

bool multi_start_job(struct multi_job *job) {
        return curl_easy_setopt(job->easy, CURLOPT_PRIVATE, job) == CURLE_OK &&
               curl_multi_add_handle(state.multi, job->easy) == CURLM_OK;
}

void multi_release_handle(struct multi_job *job) {
        if (!job->easy)
                return;
        curl_multi_remove_handle(state.multi, job->easy);
        if (state.spare_count < MAX_SPARE_HANDLES) {
                curl_easy_reset(job->easy);
                state.spares[state.spare_count++] = job->easy;
        } else {
                curl_easy_cleanup(job->easy);
        }
        job->easy = nullptr;

        if (--state.job_count == 0 && !state.idle_timer.armed) {
                state.has_activity = false;
                timer_arm(&state.idle_timer, IDLE_TIMEOUT);
        }
}
