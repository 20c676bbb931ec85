/* One command on one host, over libssh where that is plainly right and the system's ssh elsewhere.
 * A login that the server drops is tried again; a command that may have started never is.
 * DDLAUNCH_SSH=system or DDLAUNCH_SSH=libssh allows only that way. */
#pragma once

#include "launcher/spawn/plan.h"
#include "launcher/spawn/prompts.h"

enum { REMOTE_FAILED_CODE = 255 };

struct remote_request {
    struct destination destination;
    const char *command;
    /* The command has an input, and prints as soon as it starts: ssh itself never says when. */
    bool converses;
    char *const *ssh_arguments; /* they mean the system's ssh; see struct openssh_call */
    bool replace_ssh_defaults;
    /* In place of ssh: a program that runs its further arguments on the host, and their env. */
    const struct strv *runner, *runner_env;
    int64_t connect_timeout_ms; /* for each try; 0 for none */
};

enum remote_end { REMOTE_EXITED, REMOTE_SIGNALLED, REMOTE_FAILED };

struct remote_outcome {
    enum remote_end end; /* the system's ssh tells of a signal as of its own failure */
    int exit_code;       /* the command's, 128 + signal, or REMOTE_FAILED_CODE */
    const char *why;     /* for REMOTE_FAILED */
    bool already_said;   /* the cause was among the errors */
};

/* Any of them may destroy the remote. */
struct remote_handlers {
    /* Logged in. Where that cannot be known, it is called at the start of each try. */
    void (*started)(void *context);
    /* The errors include ssh's own messages. */
    void (*output)(void *context, bool is_error, const char *bytes, size_t length);
    void (*ended)(void *context, const struct remote_outcome *outcome);
};

/* For REMOTE_SIGNALLED: such as "Killed". */
const char *remote_signal_text(const struct remote_outcome *outcome);

/* What all remotes share: the user's ssh configuration, read now. */
struct remote_setup *remote_setup_create(struct children *children, const struct prompts *prompts,
                                         struct error *error);
/* After its remotes. Accepts NULL. */
void remote_setup_destroy(struct remote_setup *setup);

/* What the request points to outlives the remote. Handlers never run inside this call. */
struct remote *remote_start(struct remote_setup *setup, const struct remote_request *request,
                            const struct remote_handlers *handlers, void *context);
/* For a command that converses and has printed; see piped_input and piped_release. */
int remote_input(const struct remote *remote);
void remote_release(struct remote *remote, int *input, int *output);
/* Ends the session if it still runs, with no further call. Accepts NULL. */
void remote_destroy(struct remote *remote);
