/* Where each rank's output goes, in the syntax of torchrun's --redirects, --tee and
 * --local-ranks-filter. Streams are 1 for stdout and 2 for stderr, and add up as bits. */
#pragma once

#include "base/error.h"
#include "launcher/core/job.h"

/* The streams that "3" or "0:1,1:2" names for a local rank; -1 if it is neither form. */
int streams_named(const char *setting, int local_rank, struct error *error);
/* 1 if "0,2" lists the rank or is empty, 0 if not, -1 if it is no such list. */
int streams_rank_is_listed(const char *list, int local_rank, struct error *error);

/* These take settings that the two above have accepted. */
bool streams_is_teed(const struct job *job, int local_rank, int stream);
bool streams_is_shown(const struct job *job, int local_rank, int stream);
/* What goes before a teed line. The caller frees it. */
char *streams_tee_prefix(const struct job *job, const char *host, int rank, int local_rank);
