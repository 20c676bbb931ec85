/* Carries ranks' output into their files and on to ddlaunch.
 *
 * What the channel has no room for waits in the files. While ddlaunch is there, a rank that gets
 * too far ahead of it is made to wait, so nothing is lost. While it is away, ranks run freely, and
 * what rotates out of the files is reported as a gap when it returns. */
#pragma once

#include "launcher/agent/session.h"

struct output *output_create(struct event_base *base, struct session *session,
                             const struct job *job, const struct strv *env, struct error *error);
void output_destroy(struct output *output);

/* Gives the rank's ends of two pipes, which the caller closes. The result lasts until
 * output_end_attempt. */
struct rank_output *output_add_rank(struct output *output, int attempt, int rank, int local_rank,
                                    int fds[2], struct error *error);
/* The rank's folder of logs; NULL if there are no files. */
const char *output_folder(const struct rank_output *rank);
/* Takes what the rank wrote before it exited, and fills in what that shows. */
void output_testify(struct rank_output *rank, int64_t stopped_ms, struct rank_exit *exit,
                    struct arena *arena);
/* Once the attempt's processes are gone. */
void output_end_attempt(struct output *output);

/* Ranks that are being stopped must be able to save, so they wait for no reader. */
void output_set_hurry(struct output *output, bool is_hurried);
/* When the session has changed. */
void output_pump(struct output *output);
bool output_is_sent(const struct output *output);
