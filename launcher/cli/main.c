/* ddlaunch reads its command line, forks the keeper, and becomes the keeper's first viewer. */
#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/cli/jobs.h"
#include "launcher/cli/settings.h"
#include "launcher/cli/viewer.h"
#include "launcher/keeper/keeper.h"
#include "launcher/os/process.h"
#include "launcher/spawn/askpass.h"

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
    struct record *record = launch->job.is_dry_run ? NULL : record_create(launch->name, &error);
    keeper_run(launch, VIEWER_FD, record, record || launch->job.is_dry_run ? NULL : error.text);
    record_destroy(record);
    return 0;
}

static int run(struct launch *launch, char **argv, struct error *error)
{
    int ends[2];
    if (settings_resolve(launch, error) < 0)
        return -1;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(error, "cannot make a socket");
    int terminal = launch->spawner == SPAWNER_SSH ? open("/dev/tty", O_RDWR | O_CLOEXEC) : -1;
    struct keeper_start start = {launch, argv};
    struct process_options options = {.stdio = {terminal, PROCESS_NULL, PROCESS_NULL},
                                      .extra_fd = ends[1],
                                      .new_session = true,
                                      .context = &start};
    viewer_hold_signals();
    pid_t keeper = process_fork(keeper_body, &options, error);
    file_close(&terminal);
    file_close(&ends[1]);
    int status = keeper < 0 ? -1 : viewer_run(ends[0], VIEWER_OWNER);
    file_close(&ends[0]);
    if (keeper > 0 && status == VIEWER_KEEPER_DIED)
        return error_set(error, "the job's keeper process has died%s%s",
                         launch->job.outlives_channel ? "; the job may run on: ddlaunch stop " : "",
                         launch->job.outlives_channel ? launch->name : "");
    return status;
}

static int launch_main(const struct flags *flags, char **argv, struct error *error)
{
    struct launch launch;
    int status;
    if (settings_make(flags, &launch, error) < 0)
        status = -EXIT_USAGE;
    else if (flags_get(flags, FLAG_NAME) && jobs_is_running(launch.name))
        status = EXIT_USAGE * error_set(error, "a job named %s is already running", launch.name);
    else if ((status = run(&launch, argv, error)) < 0)
        status = -EXIT_OWN_FAILURE;
    settings_free(&launch);
    return status;
}

int main(int argc, char **argv)
{
    askpass_dispatch(argc, argv);
    process_init();
    if (sodium_init() < 0)
        return EXIT_OWN_FAILURE;
    if (argc > 1 && jobs_is_command(argv[1]))
        return jobs_main(argc - 1, argv + 1);
    struct flags flags = {0};
    struct error error;
    int status = 0; /* negative with an error to print */
    if (flags_parse(&flags, argc, argv, &error) < 0)
        status = -EXIT_USAGE;
    else if (flags_get(&flags, FLAG_HELP))
        flags_print_help(stdout);
    else if (flags_get(&flags, FLAG_VERSION))
        puts(PACKAGE_STRING);
    else
        status = launch_main(&flags, argv, &error);
    if (status < 0)
        fprintf(stderr, "ddlaunch: %s\n", error.text);
    flags_free(&flags);
    return abs(status);
}
