#pragma once

#include "common/spec.h"

/* Describes a spec for logs and status output, without any value that could be a secret. */

/* Returns the host of the URL, or the name of the program, package or image, as a span into `spec`. */
struct span get_display_name(const struct spec *spec);
struct span get_url_host(const char *url); /* with the port, as a span into `url` */

/* Appends the names of the attributes that differ to the empty buffer `out`. Environments must be sorted. */
void append_spec_differences(struct buffer *out, const struct spec *a, const struct spec *b);

/* Returns the index of the argument that a launcher such as npx or docker runs, or 0. */
size_t find_program_argument(const struct spec *spec);
