#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Traverses process trees through /proc, not atomically: processes may start and exit meanwhile. */

typedef void (*proctree_visitor)(pid_t pid, pid_t parent, void *context);

pid_t proctree_get_parent(pid_t pid); /* 0 if it has none, or has exited */
bool proctree_has_name(pid_t pid, const char *name);
void proctree_visit_children(pid_t parent, proctree_visitor visit, void *context);

/* Visits children before their parent. */
void proctree_visit_descendants(pid_t root, proctree_visitor visit, void *context);

/* Signals every descendant of the caller, and never an unrelated process that reused a pid. */
void proctree_signal_descendants(int signal);

/* The same for one descendant, which a traversal has just visited as a child of `parent`. */
void proctree_signal_process(pid_t pid, pid_t parent, int signal);

/* These aggregate over the descendants of `root`. */
uint64_t proctree_get_cpu_time(pid_t root); /* nanoseconds, including reaped children */
uint64_t proctree_get_memory(pid_t root);   /* PSS, in bytes */
bool proctree_is_listening(pid_t root);     /* on a TCP or Unix socket */
