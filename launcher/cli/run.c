#include "launcher/cli/run.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/keeper/keeper.h"
#include "launcher/os/process.h"

enum { VIEWER_FD = 3 };

struct keeper_start {
    struct launch *launch;
    char **argv;
};

/* The terminal comes as standard input, and nothing else of the user's is kept open. */
static int keeper_body(void *context)
{
    const struct keeper_start *start = context;
    struct launch *launch = start->launch;
    struct error error;
    process_rename(start->argv, "ddkeeper");
    fcntl(VIEWER_FD, F_SETFD, FD_CLOEXEC);
    launch->terminal_fd = isatty(STDIN_FILENO) ? STDIN_FILENO : -1;
    struct record *record = launch->adopted_from     ? record_open(launch->adopted_from, &error)
                            : launch->job.is_dry_run ? NULL
                                                     : record_create(launch->name, &error);
    keeper_run(launch, VIEWER_FD, record, record || launch->job.is_dry_run ? NULL : error.text);
    record_destroy(record);
    return 0;
}

int run_job(struct launch *launch, char **argv, enum viewer_role role, struct error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(error, "cannot make a socket");
    int terminal = launch->spawner == SPAWNER_SSH ? open("/dev/tty", O_RDWR | O_CLOEXEC) : -1;
    struct keeper_start start = {launch, argv};
    struct process_options options = {.stdio = {terminal, PROCESS_NULL, PROCESS_NULL},
                                      .extra_fd = ends[1],
                                      .new_session = true,
                                      .context = &start};
    if (role != VIEWER_GUEST)
        viewer_hold_signals();
    pid_t keeper = process_fork(keeper_body, &options, error);
    file_close(&terminal);
    file_close(&ends[1]);
    int status = keeper < 0 ? -1 : viewer_run(ends[0], role);
    file_close(&ends[0]);
    if (keeper > 0 && status == VIEWER_KEEPER_DIED)
        return error_set(error, "the job's keeper process has died%s%s",
                         launch->job.outlives_channel ? "; the job may run on: ddlaunch stop " : "",
                         launch->job.outlives_channel ? launch->name : "");
    return status;
}
