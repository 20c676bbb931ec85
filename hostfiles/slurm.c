#include "hostfiles/slurm.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "hostfiles/hostlist.h"

/* The value of " KEY=" or of a leading "KEY=", up to the end of the line; "" if there is none. */
static const char *field(const char *line, const char *key)
{
    for (const char *at = line; (at = strstr(at, key)); at++)
        if (at == line || at[-1] == ' ')
            return at + strlen(key);
    return "";
}

/* Words such as None and Unknown count as 0. */
static int64_t number(const char *line, const char *key)
{
    return strtoll(field(line, key), NULL, 10);
}

static char *word(const char *line, const char *key)
{
    const char *value = field(line, key);
    return xstrndup(value, strcspn(value, " "));
}

static int read_count(const char *text)
{
    unsigned long count = strtoul(text, NULL, 10);
    return count < HOSTS_SLOTS_LIMIT ? (int)count : HOSTS_SLOTS_LIMIT;
}

/* "0-2,5)" */
static int count_indices(const char *list)
{
    long count = 0;
    for (char *next = (char *)list; *next >= '0' && *next <= '9'; next += *next == ',') {
        long first = strtol(next, &next, 10);
        long last = *next == '-' ? strtol(next + 1, &next, 10) : first;
        if (last >= first && last - first < HOSTS_SLOTS_LIMIT)
            count += last - first + 1;
    }
    return count < HOSTS_SLOTS_LIMIT ? (int)count : HOSTS_SLOTS_LIMIT;
}

/* "gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic:1(IDX:0)"; before Slurm 20, "gpu(IDX:0-1)";
 * with no device files configured, "gpu(CNT:2)". */
static int count_gpus(const char *resources)
{
    int count = 0;
    for (const char *next = resources; *next && *next != ' ';) {
        const char *details = next + strcspn(next, "(, ");
        bool is_gpu = text_starts_with(next, "gpu:") || text_starts_with(next, "gpu(");
        if (is_gpu && text_starts_with(details, "(IDX:"))
            count += count_indices(details + strlen("(IDX:"));
        else if (is_gpu && text_starts_with(details, "(CNT:"))
            count += read_count(details + strlen("(CNT:"));
        next = *details == '(' ? details + strcspn(details, ")") : details;
        next += strspn(next, "),");
    }
    return count < HOSTS_SLOTS_LIMIT ? count : HOSTS_SLOTS_LIMIT;
}

static int add_nodes(struct slurm_job *job, int part, const char *line, struct error *error)
{
    struct hosts *nodes = &job->nodes;
    size_t first = nodes->count;
    char *list = word(line, "Nodes=");
    int result = hosts_add_list(nodes, list, error);
    free(list);
    for (size_t i = first; i < nodes->count; i++) {
        nodes->items[i].allocated_gpus = count_gpus(field(line, "GRES="));
        nodes->items[i].slurm_part = part;
    }
    job->has_gpu_share |=
        fnmatch("?(*,)@(mps|shard)[:(]*", field(line, "GRES="), FNM_EXTMATCH) == 0;
    return result;
}

/* A line is known by its first key, since others hold the user's own text, such as the name. */
static void parse_line(struct slurm_job *job, const char *line)
{
    if (text_starts_with(line, "JobState=") && !job->state) {
        job->state = word(line, "JobState=");
        job->has_run_out = text_starts_with(field(line, "Reason="), "TimeLimit");
        job->has_failed_node = text_starts_with(field(line, "Reason="), "NodeDown");
    } else if (text_starts_with(line, "Priority=") && !job->qos) {
        job->qos = word(line, "QOS=");
    } else if (text_starts_with(line, "Partition=") && !job->partition) {
        job->partition = word(line, "Partition=");
    } else if (text_starts_with(line, "Requeue=")) {
        job->may_requeue = number(line, "Requeue=");
        job->restarts = (int)number(line, "Restarts=");
        job->is_batch = number(line, "BatchFlag=");
    } else if (text_starts_with(line, "RunTime=")) {
        job->has_time_limit = !text_starts_with(field(line, "TimeLimit="), "UNLIMITED");
    } else if (text_starts_with(line, "StartTime=")) {
        job->start_s = number(line, "StartTime=");
        job->end_s = number(line, "EndTime=");
    } else if (text_starts_with(line, "Preempt")) {
        job->preempt_s = number(line, "PreemptTime=");
    }
}

static void parse_late_line(struct slurm_job *job, int part, const char *line)
{
    /* Slurm 22.05 refuses some steps of such a job unless they say --gpus too. 24.11, which writes
     * gres/gpu here, never starts a step that says so on any node but the first. */
    if (text_starts_with(line, "   TresPerJob="))
        job->needs_gpu_total[part] = strstr(line, "gres:gpu") != NULL;
    else if (!part && fnmatch("   Std@(Out|Err)=*", line, FNM_EXTMATCH) == 0)
        strv_add(&job->logs, strchr(line, '=') + 1);
}

int slurm_job_parse(const char *text, struct slurm_job *job, struct error *error)
{
    struct strv lines = {0};
    int result = 0;
    *job = (struct slurm_job){0};
    strv_split(&lines, text, "\n");
    /* From Command= on come the user's own texts, which may be whole scripts, as with --wrap. */
    bool is_late = false;
    int part = 0;
    for (size_t i = 1; i < lines.count && result == 0; i++) {
        const char *line = lines.items[i], *rest = line + strspn(line, " ");
        is_late |= text_starts_with(line, "   Command=");
        if (fnmatch("JobId=[0-9]* HetJobId=*", line, 0) == 0 && part + 1 < SLURM_PART_LIMIT) {
            part++;
            is_late = false;
        } else if (fnmatch("JobId=[0-9]* *", line, 0) == 0) {
            break;
        } else if (is_late) {
            parse_late_line(job, part, line);
        } else if (rest > line && text_starts_with(rest, "Nodes=")) {
            result = add_nodes(job, part, rest, error);
        } else if (rest > line && !part) {
            parse_line(job, rest);
        }
    }
    strv_free(&lines);
    return result == 0 && !job->state ? error_set(error, "scontrol gave no JobState") : result;
}

void slurm_job_free(struct slurm_job *job)
{
    free(job->state);
    free(job->partition);
    free(job->qos);
    strv_free(&job->logs);
    hosts_free(&job->nodes);
    *job = (struct slurm_job){0};
}

bool slurm_job_has_gpus(const struct slurm_job *job)
{
    for (size_t i = 0; i < job->nodes.count; i++)
        if (job->nodes.items[i].allocated_gpus)
            return true;
    return false;
}

/* It is SIGNALING just when we are likeliest to ask. */
bool slurm_job_is_live(const struct slurm_job *job)
{
    return fnmatch("@(RUNNING|SIGNALING|SUSPENDED|STOPPED|RESIZING|CONFIGURING)", job->state,
                   FNM_EXTMATCH) == 0;
}

/* A job that is ending shows only as COMPLETING, whatever ended it. */
enum slurm_fate slurm_job_fate(const struct slurm_job *start, const struct slurm_job *now)
{
    bool is_preempted = now->preempt_s && now->preempt_s >= start->start_s;
    if (now->restarts > start->restarts)
        return is_preempted ? SLURM_EVICTED : SLURM_REQUEUED;
    if (slurm_job_is_live(now))
        return is_preempted ? SLURM_PREEMPTED : SLURM_RUNS_ON;
    if (strcmp(now->state, "NODE_FAIL") == 0 || now->has_failed_node)
        return SLURM_NODE_FAILED;
    if (strcmp(now->state, "TIMEOUT") == 0 || now->has_run_out)
        return SLURM_TIMED_OUT;
    return is_preempted ? SLURM_EVICTED : SLURM_CANCELLED;
}

int slurm_gpus_of_task(const char *bindings)
{
    struct strv each = {0};
    int count = 0;
    strv_split(&each, bindings, "+");
    for (size_t i = 0; i < each.count; i++)
        if (fnmatch("?(gres/)gpu:?(verbose,)per_task:*", each.items[i], FNM_EXTMATCH) == 0)
            count = read_count(strrchr(each.items[i], ':') + 1);
    strv_free(&each);
    return count;
}

/* What follows `key` and any '=', up to the end of the line or a blank. The caller frees it. */
static char *setting(const char *text, const char *key)
{
    const char *value = strstr(text, key);
    value = value ? value + strlen(key) : "";
    value += strspn(value, " =");
    return xstrndup(value, strcspn(value, " \n"));
}

static bool setting_holds(const char *text, const char *key, const char *part)
{
    char *value = setting(text, key);
    bool holds = strcasestr(value, part);
    free(value);
    return holds;
}

struct slurm_preemption slurm_preemption_parse(const char *config)
{
    char *version = setting(config, "\nSLURM_VERSION");
    bool is_new = strtol(version, NULL, 10) >= 24;
    free(version);
    return (struct slurm_preemption){
        .is_by_partition = is_new && setting_holds(config, "\nPreemptType", "partition_prio"),
        .is_by_qos = is_new && setting_holds(config, "\nPreemptType", "qos"),
        .requeues_by_default = setting_holds(config, "\nPreemptMode", "requeue"),
    };
}

bool slurm_preemption_requeues(struct slurm_preemption preemption, const char *answer)
{
    if (preemption.is_by_partition)
        return setting_holds(answer, " PreemptMode", "requeue");
    return setting_holds(answer, "", "requeue") ||
           (strcmp(answer, "cluster\n") == 0 && preemption.requeues_by_default);
}
