#include "launcher/core/job.h"

#include <limits.h>

static void code_policy(struct codec *codec, struct policy *policy)
{
    codec_int(codec, &policy->min_nodes, 1, NODE_LIMIT);
    codec_int(codec, &policy->max_nodes, 1, NODE_LIMIT);
    codec_int(codec, &policy->roster, 0, NODE_LIMIT);
    codec_int(codec, &policy->max_restarts, 0, INT_MAX);
    codec_amount(codec, &policy->node_timeout_ms);
    codec_amount(codec, &policy->join_timeout_ms);
    codec_amount(codec, &policy->last_call_ms);
    codec_amount(codec, &policy->hang_notice_ms);
    codec_amount(codec, &policy->hang_timeout_ms);
    codec_bool(codec, &policy->has_one_launcher);
}

static void code_program(struct codec *codec, struct job *job)
{
    CODEC_ENUM(codec, job->run_mode, RUN_MODE_COUNT);
    codec_strv(codec, &job->command);
    codec_text(codec, &job->workdir);
    codec_text(codec, &job->setup);
    codec_text(codec, &job->caller_python);
    codec_text(codec, &job->caller_path);
    codec_strv(codec, &job->place_env);
    codec_strv(codec, &job->carried_env);
    codec_strv(codec, &job->template_env);
    codec_strv(codec, &job->given_env);
    codec_bool(codec, &job->has_terminal);
    codec_int(codec, &job->terminal_columns, 0, INT_MAX);
}

static void code_torchrun_settings(struct codec *codec, struct job *job)
{
    codec_text(codec, &job->role);
    codec_text(codec, &job->log_dir);
    codec_text(codec, &job->redirects);
    codec_text(codec, &job->tee);
    codec_text(codec, &job->shown_ranks);
    codec_text(codec, &job->tee_prefix);
    codec_strv(codec, &job->stdout_filters);
    codec_strv(codec, &job->stderr_filters);
    codec_text(codec, &job->numa_binding);
    codec_text(codec, &job->handled_signals);
    codec_bool(codec, &job->replaces_macros);
    codec_bool(codec, &job->has_virtual_local_rank);
    codec_bool(codec, &job->rank0_hosts_store);
}

void job_code(struct codec *codec, struct job *job)
{
    codec_text(codec, &job->run_id);
    codec_fixed(codec, &job->secret, sizeof job->secret);
    codec_bool(codec, &job->is_private);
    codec_bool(codec, &job->is_on_one_machine);
    codec_bool(codec, &job->is_dry_run);
    codec_bool(codec, &job->has_no_hook);
    codec_bool(codec, &job->outlives_channel);
    code_policy(codec, &job->policy);
    codec_amount(codec, &job->shutdown_timeout_ms);
    code_program(codec, job);
    code_torchrun_settings(codec, job);
    codec_bool(codec, &job->is_under_slurm);
    codec_int(codec, &job->allocated_gpus, 0, SLOT_LIMIT);
    codec_text(codec, &job->image);
    codec_strv(codec, &job->docker_arguments);
    codec_bool(codec, &job->is_contained);
    codec_text(codec, &job->host);
    codec_int(codec, &job->slots, SLOTS_GPUS_OR_CPUS, SLOT_LIMIT);
    codec_bool(codec, &job->is_spare);
    codec_text(codec, &job->gpus);
    codec_text(codec, &job->iface);
}

bool policy_is_flexible(const struct policy *policy)
{
    return policy->min_nodes < policy->max_nodes || policy->roster > policy->max_nodes;
}

bool policy_allows_restarts(const struct policy *policy)
{
    return policy->max_restarts > 0 || policy_is_flexible(policy);
}
