/* Everything that a run prints. Writes block, so a slow reader slows the hosts, and one process
 * writes whole lines, so none is torn. Hosts are known by their position among the targets. */
#pragma once

#include "launcher/ddsh/options.h"

/* With -c. Past it, the groups so far are printed and the rest comes as labelled lines. */
enum { OUTPUT_GROUP_LIMIT_BYTES = 256 << 20 };

struct output *output_create(const struct options *options);
void output_begin_host(struct output *output, size_t host);
void output_add(struct output *output, size_t host, bool is_error, const char *bytes,
                size_t length);
void output_end_host(struct output *output, size_t host);
/* A line of our own about a host, on standard error. */
void output_note(struct output *output, size_t host, const char *format, ...) PRINTF_LIKE(3, 4);
/* Once every host has ended: prints the groups. */
void output_finish(struct output *output);
/* The errno of a failed write to standard output, or 0. */
int output_failure(const struct output *output);
void output_destroy(struct output *output);
