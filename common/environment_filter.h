#pragma once

#include "common/spec.h"

/* Removes the variables that vary between terminals and do not affect a server, and sorts the rest. */
[[nodiscard]] int filter_volatile_variables(struct spec *spec); /* 0 or -ENOMEM */
