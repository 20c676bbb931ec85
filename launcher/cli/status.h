/* What `ddlaunch status` says of jobs, from their records. */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "base/error.h"
#include "base/strv.h"

/* The object that --json prints. */
json_t *status_read(const char *folder, struct error *error);
void status_print_state(FILE *out, const json_t *job);
int status_print_job(const char *folder, bool as_json, struct error *error);
int status_print_list(const struct strv *folders, bool as_json);
