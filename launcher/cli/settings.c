#include "launcher/cli/settings.h"

#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/number.h"
#include "launcher/core/streams.h"
#include "launcher/node/binding.h"

enum { NAME_LIMIT = 48, LABEL_COLUMNS = 8, SHORTEST_HANG_MS = 3000 };

static const char NAME_CHARACTERS[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";

int settings_node_range(const struct flags *flags, struct policy *policy, struct error *error)
{
    const char *range = flags_get(flags, FLAG_NNODES);
    if (!range)
        return 0;
    char *low = xstrndup(range, strcspn(range, ":"));
    const char *high = strchr(range, ':') ? strchr(range, ':') + 1 : low;
    int64_t min = 0, max = 0;
    int result = number_parse_int(low, 1, NODE_LIMIT, &min, error) < 0 ||
                         number_parse_int(high, min, NODE_LIMIT, &max, error) < 0
                     ? error_prefix(error, "--nnodes")
                     : 0;
    free(low);
    policy->min_nodes = (int)min;
    policy->max_nodes = (int)max;
    return result;
}

static int set_name(const struct flags *flags, struct launch *launch, struct error *error)
{
    const char *name = flags_get(flags, FLAG_NAME);
    if (name && (!*name || *name == '-' || name[strspn(name, NAME_CHARACTERS)] ||
                 strlen(name) > NAME_LIMIT))
        return error_set(error, "--name takes up to %d letters, digits and _ - . ", NAME_LIMIT);
    const char *program = flags->command.items[0], *slash = strrchr(program, '/');
    const char *stem = slash ? slash + 1 : program;
    size_t length = strspn(stem, NAME_CHARACTERS);
    if (length > strcspn(stem, "."))
        length = strcspn(stem, ".");
    if (length > NAME_LIMIT / 2 || *stem == '-')
        length = 0;
    launch->name = name ? name
                        : arena_printf(&launch->arena, "%.*s-%06x", length ? (int)length : 3,
                                       length ? stem : "job", randombytes_uniform(1 << 24));
    return 0;
}

static int set_slots(const struct flags *flags, struct launch *launch, struct error *error)
{
    static const struct {
        const char *name;
        int rule;
    } rules[] = {{"gpu", SLOTS_GPUS}, {"cpu", SLOTS_CPUS}, {"auto", SLOTS_GPUS_OR_CPUS}};
    const char *text = flags_get(flags, FLAG_NPROC_PER_NODE);
    launch->slots_are_given = text != NULL;
    launch->job.slots = launch->acts_as_torchrun ? 1 : SLOTS_GPUS_OR_ONE;
    for (size_t i = 0; text && i < COUNT_OF(rules); i++)
        if (strcmp(text, rules[i].name) == 0) {
            launch->job.slots = rules[i].rule;
            return 0;
        }
    if (text && strcmp(text, "xpu") == 0)
        return error_set(error, "--nproc-per-node xpu is not supported: give the number");
    return flags_get_int(flags, FLAG_NPROC_PER_NODE, 1, SLOT_LIMIT, &launch->job.slots, error);
}

/* Several run in turn, in one shell, until one fails. */
static const char *join_setups(const struct strv *commands, struct arena *arena)
{
    const char *script = NULL;
    for (size_t i = 0; i < commands->count; i++)
        if (script && *commands->items[i])
            script = arena_printf(arena, "{ %s\n} && { %s\n}", script, commands->items[i]);
        else if (*commands->items[i])
            script = commands->items[i];
    return script;
}

static int set_program(const struct flags *flags, struct launch *launch, struct error *error)
{
    struct job *job = &launch->job;
    bool is_module = flags_get(flags, FLAG_MODULE), is_program = flags_get(flags, FLAG_NO_PYTHON);
    if (flags_get(flags, FLAG_RUN_PATH))
        job->run_mode = RUN_SCRIPT;
    else if (is_module && is_program)
        return error_set(error, "--module and --no-python cannot go together");
    else
        job->run_mode = is_module                  ? RUN_MODULE
                        : is_program               ? RUN_PROGRAM
                        : launch->acts_as_torchrun ? RUN_SCRIPT
                                                   : RUN_BY_NAME;
    job->command = flags->command;
    job->replaces_macros = launch->acts_as_torchrun;
    job->has_virtual_local_rank = flags_get(flags, FLAG_VIRTUAL_LOCAL_RANK);
    job->setup = join_setups(&flags->values[FLAG_SETUP], &launch->arena);
    job->workdir = flags_get(flags, FLAG_WORKDIR);
    /* The path as the user knows it: the one without links may not exist on other machines. */
    char *here = job->workdir ? NULL : get_current_dir_name();
    if (!job->workdir && !(job->workdir = arena_strdup(&launch->arena, here)))
        return error_errno(error, "cannot tell the current directory");
    free(here);
    return 0;
}

static int set_image(const struct flags *flags, struct job *job, struct error *error)
{
    job->image = flags_get(flags, FLAG_IMAGE);
    job->docker_arguments = flags->values[FLAG_DOCKER_ARG];
    if (job->image && (!*job->image || *job->image == '-'))
        return error_set(error, "--image needs the name of an image, not '%s'", job->image);
    for (size_t i = 0; i < job->docker_arguments.count; i++) {
        const char *word = job->docker_arguments.items[i];
        if (fnmatch("-@(?|-+([a-z-])) *", word, FNM_EXTMATCH) == 0)
            return error_set(error, "--docker-arg takes one word: join %.*s and its value with =",
                             (int)strcspn(word, " "), word);
        if (fnmatch("@(--@(detach|tty|entrypoint)?(=*)|-*(i)[dt]*([dit]))", word, FNM_EXTMATCH) ==
            0)
            return error_set(error,
                             "leave out --docker-arg %s: the container runs ddlaunch's agent, over "
                             "pipes; --setup can do an entrypoint's work",
                             word);
    }
    return job->image || !job->docker_arguments.count
               ? 0
               : error_set(error, "--docker-arg needs --image");
}

/* ",," is a comma in the text. */
static void split_filters(const char *list, struct strv *filters)
{
    struct buffer filter = {0};
    for (const char *next = list; next; next = *next ? next + 1 : NULL) {
        if (*next && (*next != ',' || next[1] == ',')) {
            buffer_add(&filter, next, 1);
            next += *next == ',';
        } else if (filter.length) {
            strv_take(filters, buffer_take(&filter));
        }
    }
}

static int set_logs(const struct flags *flags, struct launch *launch, struct error *error)
{
    struct job *job = &launch->job;
    job->log_dir = flags_get(flags, FLAG_LOG_DIR);
    job->redirects = flags_get(flags, FLAG_REDIRECTS);
    job->tee = flags_get(flags, FLAG_TEE);
    job->shown_ranks = flags_get(flags, FLAG_LOCAL_RANKS_FILTER);
    if (streams_named(job->redirects, 0, error) < 0)
        return error_prefix(error, "--redirects");
    if (streams_named(job->tee, 0, error) < 0)
        return error_prefix(error, "--tee");
    if (streams_rank_is_listed(job->shown_ranks, 0, error) < 0)
        return error_prefix(error, "--local-ranks-filter");
    split_filters(flags_get(flags, FLAG_STDOUT_FILTERS), &job->stdout_filters);
    split_filters(flags_get(flags, FLAG_STDERR_FILTERS), &job->stderr_filters);
    job->tee_prefix = flags_get(flags, FLAG_LINE_PREFIX);
    if (!job->tee_prefix || !*job->tee_prefix)
        job->tee_prefix = getenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE");
    return 0;
}

static void set_terminal(struct launch *launch)
{
    struct winsize size = {0};
    size_t label_columns = 0;
    for (size_t i = 0; i < launch->hosts.count; i++)
        if (strlen(launch->hosts.items[i].name) + LABEL_COLUMNS > label_columns)
            label_columns = strlen(launch->hosts.items[i].name) + LABEL_COLUMNS;
    launch->job.has_terminal = !launch->detaches && ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0;
    size_t columns = size.ws_col ? size.ws_col : 80;
    launch->job.terminal_columns =
        (int)(columns > 2 * label_columns ? columns - label_columns : columns / 2);
    launch->stdout_is_terminal = isatty(STDOUT_FILENO);
}

static int check_choice(const struct flags *flags, enum flag flag, const char *choices,
                        struct error *error)
{
    const char *value = flags_get(flags, flag);
    struct strv known = {0};
    strv_split(&known, choices, ", ");
    bool is_known = !value || strv_contains(&known, value);
    strv_free(&known);
    return is_known ? 0
                    : error_set(error, "--%s %s is not supported; ddlaunch has: %s",
                                flags_name(flag), value, choices);
}

/* ddlaunch always handles these, and no others. */
static int check_signals(const char *list, struct error *error)
{
    struct strv known = {0}, wanted = {0};
    int result = 0;
    strv_split(&known, "SIGTERM SIGINT SIGHUP SIGQUIT SIGUSR1 SIGUSR2", " ");
    strv_split(&wanted, list, ", ");
    for (size_t i = 0; i < wanted.count && result == 0; i++)
        if (!strv_contains(&known, wanted.items[i]))
            result =
                error_set(error,
                          "--signals-to-handle %s is not supported; ddlaunch stops the job on "
                          "SIGTERM, SIGINT, SIGHUP and SIGQUIT, and passes on SIGUSR1 and SIGUSR2",
                          wanted.items[i]);
    strv_free(&known);
    strv_free(&wanted);
    return result;
}

/* Exits are seen at once, and ranks are always new processes, so some of these have nothing to do.
 */
static int check_choices(const struct flags *flags, struct job *job, struct error *error)
{
    int64_t unused_ms;
    if (check_choice(flags, FLAG_STORE, "agent, rank0", error) < 0 ||
        check_choice(flags, FLAG_START_METHOD, "spawn, fork, forkserver", error) < 0 ||
        check_choice(flags, FLAG_EVENT_LOG_HANDLER, "null", error) < 0 ||
        check_choice(flags, FLAG_LOGS_SPECS, "default", error) < 0 ||
        flags_get_duration(flags, FLAG_MONITOR_INTERVAL, &unused_ms, error) < 0 ||
        flags_get_duration(flags, FLAG_EXIT_BARRIER_TIMEOUT, &unused_ms, error) < 0)
        return -1;
    job->numa_binding = flags_get(flags, FLAG_NUMA_BINDING);
    if (job->numa_binding && !binding_mode_is_known(job->numa_binding))
        return error_set(error, "--numa-binding is node, socket, exclusive, core-complex or none");
    job->role = flags_get(flags, FLAG_ROLE) ? flags_get(flags, FLAG_ROLE) : "default";
    job->handled_signals = flags_get(flags, FLAG_SIGNALS_TO_HANDLE);
    if (!job->handled_signals)
        job->handled_signals = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
    const char *timer = getenv("TORCHELASTIC_ENABLE_FILE_TIMER");
    if (timer && strcmp(timer, "1") == 0)
        return error_set(
            error,
            "TORCHELASTIC_ENABLE_FILE_TIMER is not supported: nothing would watch the timers");
    return check_signals(job->handled_signals, error);
}

static bool wants_tls_store(char *const *env)
{
    for (; env && *env; env++)
        if (fnmatch("TORCH_TCPSTORE_TLS_@(CERT|PSK|PSK_FILE)=?*", *env, FNM_EXTMATCH) == 0)
            return true;
    return false;
}

/* Only PyTorch's own server speaks TLS. ddtrain has no server, and takes no notice of it. */
static void set_store(const struct flags *flags, struct job *job)
{
    const char *store = flags_get(flags, FLAG_STORE);
    const char *unshared = getenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE");
    bool has_tls = (wants_tls_store(environ) || wants_tls_store(job->given_env.items)) &&
                   !text_ends_with(job->command.items[0], "ddtrain");
    job->rank0_hosts_store =
        store ? strcmp(store, "rank0") == 0 : has_tls || (unshared && *unshared == '1');
}

static int set_watch(const struct flags *flags, struct job *job, struct error *error)
{
    struct policy *policy = &job->policy;
    policy->hang_notice_ms = 30000;
    job->has_no_hook = flags_get(flags, FLAG_NO_HOOK);
    if (flags_get_duration(flags, FLAG_HANG_NOTICE, &policy->hang_notice_ms, error) < 0 ||
        flags_get_duration(flags, FLAG_HANG_TIMEOUT, &policy->hang_timeout_ms, error) < 0)
        return -1;
    if (policy->hang_notice_ms < SHORTEST_HANG_MS ||
        (policy->hang_timeout_ms && policy->hang_timeout_ms < SHORTEST_HANG_MS))
        return error_set(error, "--hang-notice and --hang-timeout take at least %d s",
                         SHORTEST_HANG_MS / 1000);
    return 0;
}

static int set_limits(const struct flags *flags, struct launch *launch, struct error *error)
{
    struct job *job = &launch->job;
    const char *shutdown = getenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    if (shutdown && number_parse_duration_ms(shutdown, &job->shutdown_timeout_ms, error) < 0)
        return error_prefix(error, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT");
    if (flags_get_duration(flags, FLAG_SHUTDOWN_TIMEOUT, &job->shutdown_timeout_ms, error) < 0 ||
        flags_get_duration(flags, FLAG_NODE_TIMEOUT, &job->policy.node_timeout_ms, error) < 0 ||
        flags_get_duration(flags, FLAG_CONNECT_TIMEOUT, &launch->connect_timeout_ms, error) < 0 ||
        flags_get_int(flags, FLAG_FANOUT, 1, NODE_LIMIT, &launch->ssh_window, error) < 0)
        return -1;
    if (!job->policy.node_timeout_ms) /* which other timeouts take for "never" */
        return error_set(error, "--node-timeout must be above 0");
    return flags_get_int(flags, FLAG_MAX_RESTARTS, 0, INT_MAX / 4, &job->policy.max_restarts,
                         error);
}

/* The agent lies at a fixed place from this program, so that an installation can be moved. */
static int find_agent(struct launch *launch, struct error *error)
{
    char *self = realpath("/proc/self/exe", NULL);
    if (!self)
        return error_errno(error, "cannot find ddlaunch's own file");
    launch->home = arena_strdup(&launch->arena, dirname(self));
    launch->agent_path = arena_printf(&launch->arena, "%s/%s/ddagent", launch->home, AGENT_FOLDER);
    free(self);
    return access(launch->agent_path, X_OK) == 0
               ? 0
               : error_errno(error, "cannot run %s (has `make install` been run?)",
                             launch->agent_path);
}

static int set_nodes(const struct flags *flags, struct launch *launch, struct error *error)
{
    const char *slurm_job = getenv("SLURM_JOB_ID");
    if (slurm_job && *slurm_job && !flags_get(flags, FLAG_HOSTFILE))
        return settings_slurm(flags, launch, error);
    if (flags_get(flags, FLAG_SAVE_BEFORE))
        return error_set(error, "--save-before counts back from Slurm's time limit: it needs a "
                                "Slurm job, and no host file");
    bool has_hosts = flags_get(flags, FLAG_HOSTFILE) || flags_get(flags, FLAG_HOSTS);
    return (has_hosts ? settings_hosts : settings_rendezvous)(flags, launch, error);
}

int settings_defaults(struct launch *launch, struct error *error)
{
    *launch = (struct launch){
        .job = {.policy = {.min_nodes = 1,
                           .max_nodes = 1,
                           .node_timeout_ms = 30000,
                           .join_timeout_ms = 600000,
                           .last_call_ms = 30000},
                .shutdown_timeout_ms = 30000},
        .ssh_window = 64,
        .connect_timeout_ms = 15000,
        .terminal_fd = -1,
    };
    return find_agent(launch, error);
}

int settings_make(const struct flags *flags, struct launch *launch, struct error *error)
{
    if (settings_defaults(launch, error) < 0)
        return -1;
    launch->job.is_dry_run = flags_get(flags, FLAG_DRY_RUN);
    launch->detaches = flags_get(flags, FLAG_DETACH);
    if (!flags->command.count)
        return error_set(error, "no program to run; see ddlaunch --help");
    if (set_name(flags, launch, error) < 0 || set_limits(flags, launch, error) < 0 ||
        check_choices(flags, &launch->job, error) < 0 || set_nodes(flags, launch, error) < 0 ||
        set_watch(flags, &launch->job, error) < 0 || set_slots(flags, launch, error) < 0 ||
        set_program(flags, launch, error) < 0 || set_image(flags, &launch->job, error) < 0 ||
        set_logs(flags, launch, error) < 0 || settings_sync(flags, launch, error) < 0 ||
        settings_environment(flags, launch, error) < 0)
        return -1;
    if (launch->job.policy.has_one_launcher) {
        randombytes_buf(&launch->job.secret, sizeof launch->job.secret);
        launch->job.is_private = true;
    }
    set_store(flags, &launch->job);
    set_terminal(launch);
    return 0;
}

void settings_free(struct launch *launch)
{
    struct job *job = &launch->job;
    strv_free(&job->place_env);
    strv_free(&job->carried_env);
    strv_free(&job->template_env);
    strv_free(&job->given_env);
    strv_free(&job->stdout_filters);
    strv_free(&job->stderr_filters);
    strv_free(&launch->pulled_paths);
    slurm_job_free(&launch->slurm.job);
    hosts_free(&launch->hosts);
    arena_free(&launch->arena);
}
