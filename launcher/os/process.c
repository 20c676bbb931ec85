#include "launcher/os/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/strv.h"

enum { EXTRA_FD = 3, REPORT_FD = 4, CANNOT_RUN = 127 };

static struct rlimit first_file_limit;

void process_init(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    file_close(&fd);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* an inherited ignore would discard exit statuses */
    if (!first_file_limit.rlim_max && getrlimit(RLIMIT_NOFILE, &first_file_limit) == 0)
        setrlimit(RLIMIT_NOFILE,
                  &(struct rlimit){first_file_limit.rlim_max, first_file_limit.rlim_max});
}

void process_rename(char **argv, const char *name)
{
    size_t first_size = strlen(argv[0]) + 1;
    for (char **argument = argv; *argument; argument++)
        memset(*argument, 0, strlen(*argument));
    snprintf(argv[0], first_size, "%s", name);
    prctl(PR_SET_NAME, name);
}

static bool is_executable(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

char *process_find_program(const char *name, const char *path)
{
    if (strchr(name, '/'))
        return is_executable(name) ? xstrdup(name) : NULL;
    struct strv folders = {0};
    strv_split(&folders, path ? path : "/usr/local/bin:/usr/bin:/bin", ":");
    char *found = NULL;
    for (size_t i = 0; i < folders.count && !found; i++) {
        char *candidate = xasprintf("%s/%s", folders.items[i], name);
        if (is_executable(candidate))
            found = candidate;
        else
            free(candidate);
    }
    strv_free(&folders);
    return found;
}

char *process_find_python(const char *chosen, const char *path)
{
    char *python = process_find_program(chosen ? chosen : "python3", path);
    return python || chosen ? python : process_find_program("python", path);
}

int process_exit_code(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

/* Everything is first copied out of the way, since a source may be another's target. */
static void arrange_descriptors(const struct process_options *options, int report_fd)
{
    int wanted[] = {options->stdio[0], options->stdio[1],
                    options->stdio[2], [EXTRA_FD] = options->extra_fd ? options->extra_fd : -1,
                    [REPORT_FD] = report_fd};
    for (int i = 0; i <= REPORT_FD; i++) {
        if (wanted[i] == PROCESS_NULL && i <= STDERR_FILENO)
            wanted[i] = open("/dev/null", O_RDWR);
        if (wanted[i] >= 0 && (wanted[i] = fcntl(wanted[i], F_DUPFD, REPORT_FD + 1)) < 0)
            _exit(CANNOT_RUN);
    }
    for (int i = 0; i <= REPORT_FD; i++)
        if (wanted[i] < 0)
            close(i);
        else if (dup3(wanted[i], i, i == REPORT_FD ? O_CLOEXEC : 0) < 0)
            _exit(CANNOT_RUN);
    closefrom(REPORT_FD + 1);
}

/* Signals stay blocked until the child has dropped the parent's handlers. */
static pid_t fork_child(const struct process_options *options, int report_fd)
{
    sigset_t all, saved;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &saved);
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        for (int number = 1; number < NSIG; number++)
            signal(number, SIG_DFL);
        if (options->new_session)
            setsid();
        if (options->death_signal &&
            (prctl(PR_SET_PDEATHSIG, options->death_signal) < 0 || getppid() != parent))
            _exit(CANNOT_RUN);
        arrange_descriptors(options, report_fd);
        if (options->prepare)
            options->prepare(options->context);
        sigemptyset(&saved);
    }
    sigprocmask(SIG_SETMASK, &saved, NULL);
    return pid;
}

pid_t process_fork(int (*body)(void *context), const struct process_options *options,
                   struct error *error)
{
    pid_t pid = fork_child(options, -1);
    if (pid == 0) {
        signal(SIGPIPE, SIG_IGN);
        _exit(body(options->context));
    }
    return pid < 0 ? error_errno(error, "cannot fork") : pid;
}

/* The pipe closes on a good exec, and carries errno after a bad one. */
static pid_t execute(const char *path, char *const *argv, char *const *env,
                     const struct process_options *options)
{
    int report[2], cause = 0;
    if (pipe2(report, O_CLOEXEC) < 0)
        return -1;
    pid_t pid = fork_child(options, report[1]);
    if (pid == 0) {
        if (first_file_limit.rlim_max)
            setrlimit(RLIMIT_NOFILE, &first_file_limit);
        execve(path, argv, env);
        cause = errno;
        file_write_all(REPORT_FD, &cause, sizeof cause);
        _exit(CANNOT_RUN);
    }
    file_close(&report[1]);
    if (pid > 0 && TEMP_FAILURE_RETRY(read(report[0], &cause, sizeof cause)) > 0) {
        TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
        pid = -1;
        errno = cause;
    }
    file_close(&report[0]);
    return pid;
}

pid_t process_start(char *const *argv, char *const *env, const struct process_options *options,
                    struct error *error)
{
    env = env ? env : environ;
    const char *search = NULL;
    for (char *const *variable = env; *variable && !search; variable++)
        if (text_starts_with(*variable, "PATH="))
            search = *variable + strlen("PATH=");
    char *path = strchr(argv[0], '/') ? xstrdup(argv[0]) : process_find_program(argv[0], search);
    errno = ENOENT;
    pid_t pid = path ? execute(path, argv, env, options) : -1;
    if (pid < 0)
        error_write_errno(error, "cannot run %s", argv[0]);
    free(path);
    return pid;
}
