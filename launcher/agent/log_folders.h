/* The layout of a node's logs, which is torchrun's: ROOT/attempt_N/LOCAL_RANK/stdout.log */
#pragma once

#include "base/error.h"
#include "launcher/core/job.h"

/* In a container: a folder of the host's, to use in place of TMPDIR. */
#define LOG_PARENT_VARIABLE "DDLAUNCH_LOG_PARENT"

/* Whether the user asked for the files, which may then be the only copy and must keep everything.
 */
bool log_folders_are_users(const struct job *job);
/* `env` is the ranks'. `*root` is NULL if files are turned off. The caller frees both results. */
int log_folders_make_root(const struct job *job, const struct strv *env, char **root,
                          struct error *error);
char *log_folders_make_rank(const char *root, int attempt, int local_rank);

/* Whoever starts the launcher may name a file for the first failure's @record, as for torchrun. A
 * `rank_folder` of NULL, or one without an error.json, writes nothing. */
void log_folders_pass_on_error(const char *rank_folder, const char *path);

/* Copies a teed stream's matching lines to attempt_N/filtered_stdout.log. NULL if there are no
 * filters; the other calls accept that. */
struct log_filter *log_filter_create(const struct job *job, const char *rank_folder, int rank,
                                     int local_rank, int stream);
void log_filter_feed(struct log_filter *filter, const void *bytes, size_t length);
void log_filter_destroy(struct log_filter *filter);
