#include "launcher/agent/prepare.h"

#include <libgen.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "hostfiles/deepspeed.h"
#include "launcher/agent/setup.h"
#include "launcher/core/rank_env.h"
#include "launcher/node/interfaces.h"
#include "launcher/node/mig.h"
#include "launcher/sync/tree.h"

enum { CONF_LIMIT_BYTES = 1 << 20 };

const char *prepared_variable(const struct prepared *node, const char *name)
{
    const char *value = strv_getenv(&node->env, name);
    return value && *value ? value : NULL;
}

static int enter_workdir(struct prepared *node, struct error *error)
{
    char *expanded = tree_expand_home(node->job->workdir);
    const char *path = arena_strdup(&node->arena, expanded);
    free(expanded);
    if (chdir(path) < 0)
        return error_errno(
            error, "cannot enter the working directory %s (see --workdir and --sync)", path);
    char *resolved = getcwd(NULL, 0);
    node->workdir = arena_strdup(&node->arena, *path == '/' || !resolved ? path : resolved);
    strv_setenv(&node->env, "PWD", "%s", node->workdir);
    free(resolved);
    return 0;
}

/* Those of the caller's folders that this node has go before its own, or after what --setup made.
 */
static void merge_path(struct prepared *node, bool callers_first)
{
    const char *own = prepared_variable(node, "PATH") ? prepared_variable(node, "PATH") : "";
    struct strv all = {0}, merged = {0};
    strv_split(&all, callers_first ? node->job->caller_path : own, ":");
    strv_split(&all, callers_first ? own : node->job->caller_path, ":");
    for (size_t i = 0; i < all.count; i++)
        if (!strv_contains(&merged, all.items[i]) && access(all.items[i], X_OK) == 0)
            strv_add(&merged, all.items[i]);
    char *path = strv_join(&merged, ":");
    if (*node->job->caller_path)
        strv_setenv(&node->env, "PATH", "%s", path);
    free(path);
    strv_free(&merged);
    strv_free(&all);
}

/* A cache may be yet to be made, so its parent is enough. An environment must be there. */
static void take_places(struct prepared *node)
{
    for (size_t i = 0; i < node->job->place_env.count; i++) {
        const char *assignment = node->job->place_env.items[i], *equals = strchr(assignment, '=');
        char *folder = arena_strdup(&node->arena, equals ? equals + 1 : "");
        bool is_python = text_starts_with(assignment, "VIRTUAL_ENV=") ||
                         text_starts_with(assignment, "CONDA_PREFIX=");
        if (is_python ? !*node->job->setup && access(folder, X_OK) == 0
                      : !prepared_variable(node, assignment) &&
                            (access(folder, X_OK) == 0 || access(dirname(folder), W_OK) == 0))
            strv_putenv(&node->env, assignment);
    }
}

static void put_all(struct strv *env, const struct strv *assignments)
{
    for (size_t i = 0; i < assignments->count; i++)
        strv_putenv(env, assignments->items[i]);
}

/* The first file that sets a name wins, as in NCCL. */
static void read_nccl_conf(struct prepared *node)
{
    const char *own = prepared_variable(node, "NCCL_CONF_FILE"),
               *home = prepared_variable(node, "HOME");
    const char *paths[] = {own ? own
                               : arena_printf(&node->arena, "%s/.nccl.conf", home ? home : ""),
                           "/etc/nccl.conf"};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        struct buffer text = {0};
        struct error unused;
        if (file_read(paths[i], CONF_LIMIT_BYTES, &text, &unused) == 0)
            strv_split(&node->nccl_conf, buffer_text(&text), "\r\n");
        buffer_free(&text);
    }
}

static int apply_interface_settings(struct prepared *node, struct error *error)
{
    const struct job *job = node->job;
    if (*job->iface) {
        const char *exact = arena_printf(&node->arena, "=%s", job->iface);
        if (interfaces_restrict(&node->info, exact, error) < 0)
            return error_set(error, "iface=%s %s", job->iface, error->text);
        /* The host file speaks for this job, and so outranks the node's own settings. */
        if (!strv_getenv(&job->given_env, "NCCL_SOCKET_IFNAME"))
            strv_setenv(&node->env, "NCCL_SOCKET_IFNAME", "%s", exact);
        if (!strv_getenv(&job->given_env, "GLOO_SOCKET_IFNAME"))
            strv_setenv(&node->env, "GLOO_SOCKET_IFNAME", "%s", job->iface);
        return 0;
    }
    const char *nccl = rank_env_nccl_settings(&node->env, &node->nccl_conf).socket_ifname;
    const char *gloo = prepared_variable(node, "GLOO_SOCKET_IFNAME");
    if (!nccl && !gloo)
        return 0;
    if (interfaces_restrict(&node->info, nccl ? nccl : arena_printf(&node->arena, "=%s", gloo),
                            error) < 0)
        session_say(node->session, CHANNEL_NODE_NOTICE, "%s_SOCKET_IFNAME=%s %s",
                    nccl ? "NCCL" : "GLOO", nccl ? nccl : gloo, error->text);
    return 0;
}

static int count_cpus(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : SLOT_LIMIT;
}

static int count_slots(struct prepared *node, struct error *error)
{
    int rule = node->job->slots, gpus = (int)node->gpus.count;
    int allocated = node->job->allocated_gpus;
    if (allocated && gpus != allocated)
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "Slurm allocated %d GPUs here, but %d can be seen%s%s", allocated, gpus,
                    *node->gpus.problem ? ": " : "", node->gpus.problem);
    if (rule > 0)
        return rule;
    if (allocated && rule != SLOTS_CPUS)
        return gpus && gpus < allocated ? gpus : allocated;
    if (rule != SLOTS_CPUS && *node->gpus.problem)
        return error_set(error, "cannot count the GPUs (%s); slots= or --nproc-per-node can say",
                         node->gpus.problem);
    if (rule == SLOTS_GPUS && !gpus)
        return error_set(error, "--nproc-per-node gpu, but no GPU is visible");
    if (rule == SLOTS_CPUS || (rule == SLOTS_GPUS_OR_CPUS && !gpus))
        return count_cpus();
    return gpus ? gpus : 1;
}

/* The list of the visible GPUs that remain when the places in "^3^1" are taken out. */
static const char *leave_out_gpus(struct prepared *node, const char *places, struct error *error)
{
    struct gpu_list *gpus = &node->gpus;
    struct gpu_list left = {.items = xcalloc(gpus->count + 1, sizeof *left.items),
                            .count = gpus->count};
    for (size_t i = 0; i < gpus->count; i++)
        left.items[i] = gpus->items[i];
    gpus_keep_visible(&left, strv_getenv(&node->env, "CUDA_VISIBLE_DEVICES"));
    const char *list = "";
    for (char *next = (char *)places; list && *next == '^';) {
        size_t place = strtoul(next + 1, &next, 10);
        if (place < left.count && left.count > 1)
            memmove(left.items + place, left.items + place + 1,
                    (--left.count - place) * sizeof *left.items);
        else
            list = NULL;
    }
    for (size_t i = 0; list && i < left.count; i++)
        list = left.items[i].is_mig
                   ? arena_printf(&node->arena, "%s%s%s", list, i ? "," : "", left.items[i].uuid)
                   : arena_printf(&node->arena, "%s%s%d", list, i ? "," : "", left.items[i].index);
    if (!list)
        error_write(error, "--exclude must name some of the node's GPUs, and not all: it has %zu",
                    gpus->count);
    gpus_free(&left);
    return list;
}

/* Where there is MIG, CUDA's numbers are not nvidia-smi's, so our choice is given by UUID. */
static void settle_mig(struct prepared *node, bool is_our_choice)
{
    struct gpu_list *gpus = &node->gpus;
    if (!node->job->has_virtual_local_rank && !mig_fits_one_process(gpus)) {
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "using 1 of %zu GPUs and MIG instances, since CUDA cannot show them all to one "
                    "process; --virtual-local-rank gives each rank its own",
                    gpus->count);
        gpus->count = 1;
    }
    if (mig_shares_a_gpu(gpus))
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "some MIG instances lie on one GPU, which NCCL refuses before version 2.31");
    char *uuids = gpus_join_uuids(gpus);
    if (is_our_choice)
        strv_setenv(&node->env, "CUDA_VISIBLE_DEVICES", "%s", uuids);
    free(uuids);
}

/* CUDA's own order is fastest first. A user's own list is in whichever order the user has. */
static int choose_gpus(struct prepared *node, struct error *error)
{
    const char *listed = node->job->gpus;
    bool is_users_choice = strv_getenv(&node->env, "CUDA_VISIBLE_DEVICES");
    if (node->gpus.has_mig && !node->gpus.count)
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "the GPUs are in MIG mode and have no instances, so none can be used");
    if (node->gpus.has_mig && !is_users_choice && (!*listed || *listed == '^') &&
        mig_prefer_whole(&node->gpus))
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "leaving out the GPUs in MIG mode; CUDA_VISIBLE_DEVICES can name instances");
    if (*listed == '^' && !(listed = leave_out_gpus(node, listed, error)))
        return -1;
    size_t installed = node->gpus.count;
    if (*listed || (installed && !is_users_choice && !prepared_variable(node, "CUDA_DEVICE_ORDER")))
        strv_setenv(&node->env, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
    if (*listed)
        strv_setenv(&node->env, "CUDA_VISIBLE_DEVICES", "%s", listed);
    gpus_keep_visible(&node->gpus, strv_getenv(&node->env, "CUDA_VISIBLE_DEVICES"));
    size_t wanted = *listed != '\0';
    for (const char *next = listed; (next = strchr(next, ',')); next++)
        wanted++;
    if (node->gpus.count < wanted && !*node->gpus.problem)
        return error_set(error, "gpus=%s, but the node has %zu GPUs", listed, installed);
    if (node->gpus.has_mig && node->gpus.count)
        settle_mig(node, *listed || !is_users_choice);
    node->info.has_gpus = node->gpus.count > 0;
    node->info.has_nvswitch = node->gpus.has_nvswitch;
    return 0;
}

static int check_virtual_ranks(const struct prepared *node, struct error *error)
{
    const char *visible = strv_getenv(&node->env, "CUDA_VISIBLE_DEVICES");
    struct strv gpus = {0};
    strv_split(&gpus, visible ? visible : "", ", ");
    bool is_short =
        node->job->has_virtual_local_rank && gpus.count && gpus.count < (size_t)node->info.slots;
    strv_free(&gpus);
    return is_short ? error_set(error,
                                "--virtual-local-rank needs a GPU for each of %d ranks, and "
                                "CUDA_VISIBLE_DEVICES is %s",
                                node->info.slots, visible)
                    : 0;
}

static int inspect(struct prepared *node, struct error *error)
{
    const struct job *job = node->job;
    read_nccl_conf(node);
    if (*job->image) /* the rest is for the agent in the container */
        return choose_gpus(node, error) < 0 ? -1
                                            : interfaces_discover(&node->info, &node->arena, error);
    if (choose_gpus(node, error) < 0 || (node->info.slots = count_slots(node, error)) < 0 ||
        check_virtual_ranks(node, error) < 0 ||
        program_resolve(job, &node->env, &node->program, error) < 0 ||
        interfaces_discover(&node->info, &node->arena, error) < 0 ||
        apply_interface_settings(node, error) < 0)
        return -1;
    const char *python = node->program.argv.items[0];
    if (node->program.is_python && *job->caller_python && !*job->setup &&
        !prepared_variable(node, "PYTHON_EXEC") && strcmp(python, job->caller_python) != 0)
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "using %s, not your %s; --setup can choose another Python", python,
                    job->caller_python);
    if (program_is_launcher(job))
        session_say(node->session, CHANNEL_NODE_NOTICE,
                    "WARNING: the program is itself a launcher, so each rank starts ranks of "
                    "its own; name your script in its place");
    char *gpus = gpus_describe(&node->gpus);
    if (node->gpus.count)
        session_say(node->session, CHANNEL_GPUS, "%s", gpus);
    free(gpus);
    node->info.script = node->program.script;
    node->info.name = job->host;
    node->info.is_spare = job->is_spare;
    node->info.min_nodes = job->policy.min_nodes;
    node->info.max_nodes = job->policy.max_nodes;
    return 0;
}

static void gpus_listed_cb(void *context, struct gpu_list list)
{
    struct prepared *node = context;
    struct error error;
    node->gpus = list;
    node->callback(node->context, inspect(node, &error) < 0 ? error.text : NULL);
}

static void setup_done_cb(void *context, const char *failure)
{
    struct prepared *node = context;
    if (failure) {
        node->callback(node->context, failure);
        return;
    }
    strv_setenv(&node->env, "PWD", "%s", node->workdir);
    merge_path(node, !*node->job->setup);
    deepspeed_env_apply(&node->job->template_env, &node->env);
    put_all(&node->env, &node->job->given_env);
    gpus_query(node->children, &node->env, gpus_listed_cb, node);
}

void prepare_node(struct prepared *node, struct children *children, struct session *session,
                  const struct job *job, prepare_cb *callback, void *context)
{
    *node = (struct prepared){.children = children,
                              .session = session,
                              .job = job,
                              .callback = callback,
                              .context = context};
    struct error error;
    strv_add_all(&node->env, environ);
    take_places(node);
    put_all(&node->env, &job->carried_env);
    put_all(&node->env, &job->given_env);
    if (enter_workdir(node, &error) < 0)
        callback(context, error.text);
    else if (*job->setup && !*job->image)
        setup_run(children, job->setup, &node->env, setup_done_cb, node);
    else
        setup_done_cb(node, NULL);
}

void prepared_free(struct prepared *node)
{
    strv_free(&node->env);
    strv_free(&node->nccl_conf);
    strv_free(&node->program.argv);
    gpus_free(&node->gpus);
    arena_free(&node->arena);
}
