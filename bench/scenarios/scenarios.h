#pragma once

#include "bench/load/group.h"
#include "bench/load/report.h"
#include "bench/load/samples.h"
#include "bench/load/settings.h"

/* The scenarios, which main.c lists with their titles. Each runs in its own process and directory. */

void scenario_calls(void);
void scenario_startup(void);
void scenario_real(void);
void scenario_adk(void);
void scenario_many_hosts(void);
void scenario_http(void);
void scenario_interfaces(void);
void scenario_payloads(void);
void scenario_checkout(void);
void scenario_clients(void);
void scenario_hosts(void);
void scenario_keys(void);
void scenario_threads(void);
void scenario_idle(void);
void scenario_cancel(void);
void scenario_reclaim(void);
void scenario_teardown(void);
