/* The one place that forks and executes. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

enum { PROCESS_NULL = -1 }; /* as a descriptor: /dev/null */

struct process_options {
    /* The child's descriptors 0, 1 and 2. All others are closed, but for `extra_fd`. */
    int stdio[3];
    int extra_fd;     /* becomes descriptor 3; 0 for none */
    bool new_session; /* its own session and process group, with no terminal */
    int death_signal; /* sent to the child when this process dies; 0 for none */
    /* Runs in the child, once its descriptors are in place. */
    void (*prepare)(void *context);
    void *context;
};

/* Runs argv[0], searched on `env`'s PATH; a NULL `env` means this process's own. The child starts
 * with default signal handling and the limit on open files that this program started with. */
pid_t process_start(char *const *argv, char *const *env, const struct process_options *options,
                    struct error *error);
/* Runs `body(options->context)` in a child, which exits with its result. */
pid_t process_fork(int (*body)(void *context), const struct process_options *options,
                   struct error *error);

/* The executable file that `name` means under this PATH, or NULL. The caller frees it. */
char *process_find_program(const char *name, const char *path);
/* The same for `chosen`, or if that is NULL for python3 or else python. */
char *process_find_python(const char *chosen, const char *path);
/* The shell's view of a wait status: the exit code, or 128 + the signal. */
int process_exit_code(int wait_status);
/* Renames this process in ps, and overwrites `argv` to do so. A process that cleans up after
 * another must not be hit by a pkill aimed at that one. */
void process_rename(char **argv, const char *name);
/* For main: keeps descriptors 0 to 2 occupied, ignores SIGPIPE, and allows all the open files that
 * the system does. */
void process_init(void);
