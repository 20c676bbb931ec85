#include "launcher/ddsh/options.h"

#include <errno.h>
#include <getopt.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/number.h"
#include "hostfiles/host_line.h"
#include "hostfiles/hostlist.h"

enum { DEFAULT_FANOUT = 32, DEFAULT_CONNECT_TIMEOUT_MS = 10000 };

/* pdsh's flags for modules and debugging. */
#define REFUSED_FLAGS "aAdFgijLMPvX"

static const struct {
    const char *name;
    int flag;
} variables[] = {{"FANOUT", 'f'},
                 {"PDSH_RCMD_TYPE", 'R'},
                 {"PDSH_CONNECT_TIMEOUT", 't'},
                 {"PDSH_COMMAND_TIMEOUT", 'u'}};

/* The man page and the completion are made from this text. */
void options_print_help(void)
{
    printf("Usage: %s [OPTION...] COMMAND...\n"
           "Runs a command on many hosts at once, as pdsh does. In the command, %%h is the\n"
           "host, %%u the user, %%n the host's number from 0, and %%%% a percent sign.\n"
           "\n"
           "Options:\n"
           "  -w LIST        hosts: node[1-8], user@login, ^FILE, /REGEX/ to filter\n"
           "  -x LIST        hosts to leave out, in the same forms\n"
           "  -H FILE        the hosts of a ddlaunch host file; -w then chooses among them\n"
           "  -l USER        log in as this user\n"
           "  -f N           at most N hosts at a time (%d)\n"
           "  -t SECONDS     time allowed for a login (%d)\n"
           "  -u SECONDS     time allowed for the command (no limit)\n"
           "  -R ssh|exec    with exec, run the command here, once for each host\n"
           "  -c, --group    print identical output once, under the hosts that gave it\n"
           "  -N             no host names before lines\n"
           "  -K             keep the domain in those names\n"
           "  -k             stop at the first failure\n"
           "  -S             exit with the largest status, even if called as pdsh\n"
           "  -b             stop at the first Ctrl-C, which otherwise shows the status\n"
           "  -q             show the settings and the hosts, and run nothing\n"
           "  -Q             the same, with every host written out\n"
           "  -V, --version  print the version\n"
           "  -h, --help     print this help\n"
           "\n"
           "Examples:\n"
           "  $ ddsh -w 'node[1-64]' -x node7 uptime\n"
           "  $ ddsh -c -H hosts nvidia-smi --query-gpu=driver_version --format=csv\n"
           "  $ ddsh -R exec -w 'node[1-4]' scp data.jsonl %%h:\n",
           program_invocation_short_name, DEFAULT_FANOUT, DEFAULT_CONNECT_TIMEOUT_MS / 1000);
}

static int set_fanout(struct options *options, const char *text, struct error *error)
{
    int64_t fanout;
    if (number_parse_int(text, 1, INT32_MAX, &fanout, error) < 0)
        return -1;
    options->fanout = (int)fanout;
    return 0;
}

static int apply_value(struct options *options, int flag, const char *value, struct error *error)
{
    switch (flag) {
    case 'w':
    case 'x':
        return targets_add(&options->targets, value, flag == 'x', error);
    case 'H':
        return targets_add_host_file(&options->targets, value, error);
    case 'l':
        options->user = value;
        return host_check_user(value, error);
    case 'f':
        return set_fanout(options, value, error);
    case 't':
        return number_parse_duration_ms(value, &options->connect_timeout_ms, error);
    case 'u':
        return number_parse_duration_ms(value, &options->command_timeout_ms, error);
    default:
        return transport_parse(value, &options->transport, error);
    }
}

static void apply_switch(struct options *options, int flag)
{
    options->largest_status |= flag == 'S';
    options->fail_fast |= flag == 'k';
    options->labels &= flag != 'N';
    options->keep_domains |= flag == 'K';
    options->batch |= flag == 'b';
    options->group |= flag == 'c';
    if (flag == 'h' || flag == 'V')
        options->action = flag == 'h' ? ACTION_HELP : ACTION_VERSION;
    if (flag == 'q' || flag == 'Q')
        options->action = flag == 'q' ? ACTION_SHOW : ACTION_SHOW_EXPANDED;
}

static int refuse_flag(int flag, const char *word, struct error *error)
{
    if (flag == ':')
        return error_set(error, "-%c needs a value", optopt);
    if (optopt && strchr(REFUSED_FLAGS, optopt))
        return error_set(error, "pdsh's -%c is not supported; -h lists the options", optopt);
    return optopt ? error_set(error, "unknown option -%c; -h lists the options", optopt)
                  : error_set(error, "unknown option %s; -h lists the options", word);
}

static int parse_flags(struct options *options, int argc, char **argv, bool *given,
                       struct error *error)
{
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                                 {"version", no_argument, NULL, 'V'},
                                                 {"group", no_argument, NULL, 'c'},
                                                 {0}};
    int flag;
    while ((flag = getopt_long(argc, argv, "+:w:x:H:l:f:t:u:R:cNKkSbqQhV", long_options, NULL)) >
           0) {
        if (flag == '?' || flag == ':')
            return refuse_flag(flag, argv[optind - 1], error);
        given[flag] = true;
        if (!optarg)
            apply_switch(options, flag);
        else if (apply_value(options, flag, optarg, error) < 0)
            return error_prefix(error, "-%c", flag);
    }
    options->command = argv + optind;
    return 0;
}

int options_parse(struct options *options, int argc, char **argv, struct error *error)
{
    const struct passwd *local = getpwuid(getuid());
    *options = (struct options){.as_pdsh = strcmp(program_invocation_short_name, "pdsh") == 0,
                                .transport = TRANSPORT_SSH,
                                .fanout = DEFAULT_FANOUT,
                                .connect_timeout_ms = DEFAULT_CONNECT_TIMEOUT_MS,
                                .labels = true};
    options->local_user = arena_strdup(&options->targets.memory, local ? local->pw_name : "");
    bool given[128] = {0};
    if (parse_flags(options, argc, argv, given, error) < 0)
        return -1;
    if (options->action == ACTION_HELP || options->action == ACTION_VERSION)
        return 0;
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i].name);
        if (value && *value && !given[variables[i].flag] &&
            apply_value(options, variables[i].flag, value, error) < 0)
            return error_prefix(error, "%s", variables[i].name);
    }
    const char *file = getenv("WCOLL");
    if (!options->targets.named && file && *file &&
        targets_add_file(&options->targets, file, error) < 0)
        return error_prefix(error, "WCOLL");
    return targets_filter(&options->targets, error);
}

/* In pdsh's layout, since scripts pick the last line out of it. */
void options_print_settings(const struct options *options)
{
    struct strv words = {0}, names = {0};
    strv_add_all(&words, options->command);
    for (size_t i = 0; i < options->targets.count; i++)
        strv_add(&names, options->targets.items[i].destination.host);
    char *command = strv_join(&words, " ");
    char *hosts = options->action == ACTION_SHOW ? hostlist_fold(&names) : strv_join(&names, ",");
    printf("Command:\t\t%s\n", *command ? command : "none");
    printf("Remote username\t\t%s\n", options->user ? options->user : options->local_user);
    printf("Rcmd type\t\t%s\n", options->transport == TRANSPORT_SSH ? "ssh" : "exec");
    printf("Connect timeout (secs)\t%g\n", (double)options->connect_timeout_ms / 1000);
    printf("Command timeout (secs)\t%g\n", (double)options->command_timeout_ms / 1000);
    printf("Fanout\t\t\t%d\n", options->fanout);
    printf("Display hostname labels\t%s\n", options->labels ? "Yes" : "No");
    printf("\n-- Target nodes --\n%s\n", hosts);
    free(command);
    free(hosts);
    strv_free(&words);
    strv_free(&names);
}

void options_free(struct options *options)
{
    targets_free(&options->targets);
}
