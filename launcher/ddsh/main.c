/* ddsh: pdsh's job, with pdsh's flags. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "launcher/ddsh/interrupt.h"
#include "launcher/ddsh/run.h"
#include "launcher/os/process.h"
#include "launcher/spawn/askpass.h"

enum { USAGE_CODE = 2 };

static int run_here(char *line, struct error *error)
{
    struct process_options options = {.stdio = {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}};
    int status = 0;
    pid_t pid = process_start((char *[]){"sh", "-c", line, NULL}, NULL, &options, error);
    return pid < 0 || waitpid(pid, &status, 0) < 0 ? -1 : process_exit_code(status);
}

/* One command a line. Returns the largest status. */
static int converse(const struct options *options, const struct run_tools *tools,
                    struct error *error)
{
    char *line = NULL;
    size_t size = 0;
    int largest = 0, status = 0;
    while (status >= 0 && !interrupt_signal()) {
        if (isatty(STDIN_FILENO))
            fprintf(stderr, "%s> ", program_invocation_short_name);
        if (getline(&line, &size, stdin) < 0)
            break;
        line[strcspn(line, "\r\n")] = '\0';
        if (strcmp(line, "quit") == 0 || strcmp(line, "exit") == 0)
            break;
        if (line[0] == '!')
            status = run_here(line + 1, error);
        else if (line[0])
            status = run_everywhere(options, tools, (char *[]){line, NULL}, true, error);
        largest = status < 0 || status > largest ? status : largest;
    }
    free(line);
    return largest;
}

static int run(const struct options *options, struct error *error)
{
    struct event_base *base = event_base_new();
    if (!base)
        return error_errno(error, "cannot start the event loop");
    int terminal_fd = open("/dev/tty", O_RDWR | O_CLOEXEC), status = -1;
    struct run_tools tools = {.children = children_create(base)};
    if ((tools.prompts = prompts_create(tools.children, terminal_fd, error)) &&
        (tools.remotes = remote_setup_create(tools.children, tools.prompts, error)))
        status = options->command[0]
                     ? run_everywhere(options, &tools, options->command, false, error)
                     : converse(options, &tools, error);
    remote_setup_destroy(tools.remotes);
    prompts_destroy(tools.prompts);
    children_destroy(tools.children);
    event_base_free(base);
    file_close(&terminal_fd);
    return status;
}

static int act(const struct options *options, struct error *error)
{
    if (options->action == ACTION_RUN)
        return run(options, error);
    if (options->action == ACTION_HELP)
        options_print_help();
    else if (options->action == ACTION_VERSION)
        printf("ddsh %s\nrcmd modules: ssh,exec (default: ssh)\n", PACKAGE_VERSION);
    else
        options_print_settings(options);
    return fflush(stdout) == 0 ? 0 : error_errno(error, "cannot write the output");
}

int main(int argc, char **argv)
{
    askpass_dispatch(argc, argv);
    process_init();
    struct options options;
    struct error error;
    bool understood = options_parse(&options, argc, argv, &error) == 0;
    int status = understood ? act(&options, &error) : -1;
    if (status < 0) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.text);
        status = understood || options.as_pdsh ? EXIT_FAILURE : USAGE_CODE;
    }
    options_free(&options);
    return status;
}
