#include "launcher/core/rank_env.h"

#include <fnmatch.h>
#include <string.h>

static const char *nccl_setting(const struct strv *env, const struct strv *conf, const char *name)
{
    const char *value = strv_getenv(env, name);
    if (!value) /* NCCL lets even an empty variable outrank its files */
        value = strv_getenv(conf, name);
    return value && *value ? value : NULL;
}

struct nccl_settings rank_env_nccl_settings(const struct strv *env, const struct strv *conf)
{
    return (struct nccl_settings){
        .socket_ifname = nccl_setting(env, conf, "NCCL_SOCKET_IFNAME"),
        .has_nvls_enable = nccl_setting(env, conf, "NCCL_NVLS_ENABLE") != NULL,
        .has_ib_disable = nccl_setting(env, conf, "NCCL_IB_DISABLE") != NULL,
    };
}

static void set_default(struct strv *env, const char *name, const char *value)
{
    const char *present = strv_getenv(env, name);
    if (!present || !*present)
        strv_setenv(env, name, "%s", value);
}

static void set_network(struct strv *env, const struct rank_env_facts *facts)
{
    const struct placement *placement = facts->placement;
    strv_setenv(env, "MASTER_ADDR", "%s", address_format(placement->master_address).text);
    strv_setenv(env, "MASTER_PORT", "%d", placement->master_port);
    /* Without the '=' NCCL matches prefixes; with it Gloo finds nothing. */
    if (!facts->nccl.socket_ifname)
        strv_setenv(env, "NCCL_SOCKET_IFNAME", "=%s", facts->interface);
    set_default(env, "GLOO_SOCKET_IFNAME", facts->interface);
    if (placement->disable_nvls && !facts->nccl.has_nvls_enable)
        strv_setenv(env, "NCCL_NVLS_ENABLE", "0");
    if (placement->disable_rdma && !facts->nccl.has_ib_disable)
        strv_setenv(env, "NCCL_IB_DISABLE", "1");
}

/* These describe the agent's task. Lightning and Accelerate would take them for the rank's. */
static void hide_slurm_task(struct strv *env)
{
    static const char *const names[] = {
        "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE",
        "SLURM_GTIDS",  "PMI_RANK",      "PMI_SIZE",     "PMIX_RANK"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        strv_unsetenv(env, names[i]);
}

void rank_env_for_node(struct strv *env, const struct rank_env_facts *facts)
{
    const struct job *job = facts->job;
    const struct placement *placement = facts->placement;
    set_network(env, facts);
    strv_setenv(env, "GROUP_RANK", "%d", placement->node_rank);
    strv_setenv(env, "GROUP_WORLD_SIZE", "%d", placement->node_count);
    strv_setenv(env, "WORLD_SIZE", "%d", placement->world_size);
    strv_setenv(env, "ROLE_WORLD_SIZE", "%d", placement->world_size);
    strv_setenv(env, "LOCAL_WORLD_SIZE", "%d", facts->slots);
    strv_setenv(env, "ROLE_NAME", "%s", job->role);
    strv_setenv(env, "TORCHELASTIC_RESTART_COUNT", "%d", placement->attempt);
    strv_setenv(env, "TORCHELASTIC_MAX_RESTARTS", "%d", job->policy.max_restarts);
    strv_setenv(env, "TORCHELASTIC_RUN_ID", "%s", job->run_id);
    strv_setenv(env, "TORCHELASTIC_USE_AGENT_STORE", job->rank0_hosts_store ? "False" : "True");
    strv_setenv(env, "TORCHELASTIC_SIGNALS_TO_HANDLE", "%s", job->handled_signals);
    set_default(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
    if (facts->slots > 1)
        set_default(env, "OMP_NUM_THREADS", "1");
    strv_setenv(env, "DDLAUNCH_HOST", "%s", job->host);
    if (job->is_under_slurm)
        hide_slurm_task(env);
    if (job->is_under_slurm && job->policy.has_one_launcher) { /* each agent is a step of its own */
        strv_setenv(env, "SLURM_NODEID", "%d", placement->node_rank);
        strv_setenv(env, "SLURM_NNODES", "%d", placement->node_count);
    }
    strv_unsetenv(env, "DDLAUNCH_SECRET");
    strv_unsetenv(env, "DDLAUNCH_TERMINAL");
    if (job->has_terminal)
        strv_setenv(env, "DDLAUNCH_TERMINAL", "%d", job->terminal_columns);
}

static void show_own_gpu_alone(struct strv *env, int local_rank)
{
    struct strv visible = {0};
    const char *setting = strv_getenv(env, "CUDA_VISIBLE_DEVICES");
    strv_split(&visible, setting ? setting : "", ", ");
    if (setting)
        strv_setenv(env, "CUDA_VISIBLE_DEVICES", "%s",
                    (size_t)local_rank < visible.count ? visible.items[local_rank] : "");
    else
        strv_setenv(env, "CUDA_VISIBLE_DEVICES", "%d", local_rank);
    strv_setenv(env, "LOCAL_RANK", "0");
    strv_free(&visible);
}

void rank_env_for_rank(struct strv *env, const struct rank_env_facts *facts, int local_rank)
{
    strv_setenv(env, "RANK", "%d", facts->placement->first_rank + local_rank);
    strv_setenv(env, "ROLE_RANK", "%d", facts->placement->first_rank + local_rank);
    strv_setenv(env, "LOCAL_RANK", "%d", local_rank);
    if (facts->job->has_virtual_local_rank)
        show_own_gpu_alone(env, local_rank);
}

bool rank_env_looks_secret(const char *name)
{
    /* Not --max-tokens, --tokenizer or NCCL_IB_PKEY. */
    return fnmatch("*@(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL?(S)|[-_]KEY|_PSK|APIKEY)?([-_]*)",
                   name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

enum travel rank_env_travel(const char *name)
{
    /* The first match counts. */
    static const struct {
        const char *pattern;
        enum travel travel;
    } rules[] = {
        {"HF_@(HOME|HUB_CACHE|DATASETS_CACHE)", TRAVEL_AS_PLACE},
        {"@(HUGGINGFACE_HUB|TRANSFORMERS)_CACHE", TRAVEL_AS_PLACE},
        {"TORCH_@(HOME|EXTENSIONS_DIR)", TRAVEL_AS_PLACE},
        {"@(VIRTUAL_ENV|CONDA_PREFIX)", TRAVEL_AS_PLACE},
        {"@(PYTHON_EXEC|DDLAUNCH_GPU_TIMEOUT)", TRAVEL_ALWAYS},
        /* These describe the caller's own hardware or installation. */
        {"NCCL_*@(IFNAME|HCA|GID_INDEX|HOSTID|COMM_ID|RAS_ADDR|TOPO_FILE|GRAPH_FILE|CONF_FILE)",
         TRAVEL_NEVER},
        {"NCCL_@(HOME|ROOT|ROOT_DIR|INCLUDE_DIR|LIB_DIR|VERSION)", TRAVEL_NEVER},
        {"TORCH_CUDA_ARCH_LIST", TRAVEL_NEVER},
        {"@(NCCL|TORCH)_*", TRAVEL_ALWAYS},
    };
    if (text_starts_with(name, "TORCH_TCPSTORE_TLS_")) /* or the store would quietly go without */
        return TRAVEL_ALWAYS;
    for (size_t i = 0; i < COUNT_OF(rules) && !rank_env_looks_secret(name); i++)
        if (fnmatch(rules[i].pattern, name, FNM_EXTMATCH) == 0)
            return rules[i].travel;
    return TRAVEL_NEVER;
}
