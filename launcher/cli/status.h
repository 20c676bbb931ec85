/* What `ddlaunch status` says of jobs, from their records and their keepers. */
#pragma once

#include "base/error.h"
#include "base/json_text.h"
#include "base/strv.h"

/* The object that --json prints. Asking the keeper for the ranks may take a moment. */
json_t *status_read(const char *folder, bool with_ranks, struct error *error);
/* One line. The caller frees it. */
char *status_describe(const json_t *job);
int status_print_job(const char *folder, bool as_json, struct error *error);
int status_print_list(const struct strv *folders, bool as_json);
