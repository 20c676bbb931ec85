/* Starts an agent on a host over ssh, sending it first if the host does not have it.
 * The program's main must begin with askpass_dispatch(argc, argv), or ssh cannot ask anything. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "hostfiles/slurm.h"
#include "launcher/os/children.h"
#include "launcher/spawn/askpass.h"

/* An agent's first output. It then prints nothing until it is spoken to. */
#define AGENT_GREETING "\nddagent: ready\n"

struct agent_starter_options {
    const char *agent_path; /* the program to send; it is run with no arguments */
    int terminal_fd;        /* for ssh's prompts; -1 if there is nobody to ask */
    int window;             /* logins in flight */
    int64_t connect_timeout_ms;
    const struct slurm_job *allocation; /* if given, srun takes the place of ssh */
};

struct agent_start_handlers {
    /* The agent has greeted. The receiver now owns both descriptors, which are non-blocking. */
    void (*ready)(void *context, int to_agent, int from_agent);
    /* The last call, with or without `ready` before it: the session is over. `exit_code` is the
     * agent's, or 255 if ssh failed. `why` is the cause for the user, without the host's name. */
    void (*ended)(void *context, int exit_code, const char *why);
    /* May be NULL. Just before `ready`: ssh accepted a new or changed host key. It may not cancel.
     */
    void (*warned)(void *context, const char *warning);
};

struct agent_starter *agent_starter_create(struct children *children,
                                           const struct agent_starter_options *options,
                                           struct error *error);
/* Cancels every start, and restores the terminal if a prompt is open. */
void agent_starter_destroy(struct agent_starter *starter);

/* Handlers run from the event loop, never inside this call. `host` outlives the start. */
struct agent_start *agent_start_ssh(struct agent_starter *starter, const struct host *host,
                                    const struct agent_start_handlers *handlers, void *context);
/* Ends the session at once, with no further call. May be called from any handler but `ended`. */
void agent_start_cancel(struct agent_start *start);
