#pragma once

#include "tests/support/host.h"
#include "tests/support/process.h"

/* The events of the test's mock servers, in order: lines of "PID EVENT" or "PID received MESSAGE". */

#define MOCK_LOG_FILE "mock.log"

const char *read_mock_log(void);
int mock_log_count(const char *part);                          /* the number of lines that contain `part` */
int mock_log_count_for_server(pid_t server, const char *part); /* the same, for one server */
json_object *mock_wait_for_message(const char *part); /* waits for the first message that contains `part` */
struct pids mock_list_servers(void);                  /* all that have started, in order */
pid_t mock_wait_for_server(size_t number);            /* the first start is number 1 */

/*
 * Starts a call that runs once `release_file` exists, and waits until a server has received it. Returns its
 * id.
 */
int start_blocked_call(struct host *host, const char *tool, const char *release_file);
