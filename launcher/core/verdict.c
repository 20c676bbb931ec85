#include "launcher/core/verdict.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "launcher/core/job.h"

static void suspect_clear(struct suspect *suspect)
{
    free(suspect->headline);
    free(suspect->details);
    *suspect = (struct suspect){0};
}

/* Takes over the newcomer's texts. */
static void keep_stronger(struct suspect *held, struct suspect newcomer)
{
    if (newcomer.evidence > held->evidence ||
        (newcomer.evidence == held->evidence && newcomer.since_ms < held->since_ms)) {
        struct suspect weaker = *held;
        *held = newcomer;
        newcomer = weaker;
    }
    suspect_clear(&newcomer);
}

static enum evidence weigh(const struct rank_exit *exit)
{
    if (!exit->was_told_to_stop && !exit->code && !exit->signal)
        return EVIDENCE_LEFT_EARLY;
    /* However it ended after our signal, that may follow from the signal. */
    if (exit->was_told_to_stop)
        return exit->was_failing && !exit->lost_a_peer ? EVIDENCE_WAS_FAILING : EVIDENCE_NONE;
    if (exit->signal == SIGKILL)
        return EVIDENCE_FAILED;
    if (exit->lost_a_peer && (exit->signal == SIGSEGV || exit->signal == SIGBUS ||
                              exit->signal == SIGILL || exit->signal == SIGFPE))
        return EVIDENCE_CRASHED;
    return exit->lost_a_peer || exit->signal == SIGPIPE ? EVIDENCE_LOST_A_PEER : EVIDENCE_FAILED;
}

static char *headline(enum evidence evidence, const char *host, int rank,
                      const struct rank_exit *exit)
{
    struct buffer text = {0};
    const char *signal_name = exit->signal ? sigabbrev_np(exit->signal) : NULL;
    buffer_printf(&text, "rank %d on %s ", rank, host);
    if (evidence == EVIDENCE_LEFT_EARLY)
        buffer_add_text(&text, "exited with code 0 while other ranks still needed it");
    else if (evidence == EVIDENCE_WAS_FAILING)
        buffer_add_text(&text, "raised an error, and was stopped before it had exited");
    else if (exit->out_of_memory)
        buffer_add_text(&text, "was killed: out of host memory");
    else if (signal_name)
        buffer_printf(&text, "was killed by signal %d (SIG%s)", exit->signal, signal_name);
    else if (exit->signal)
        buffer_printf(&text, "was killed by signal %d", exit->signal);
    else
        buffer_printf(&text, "exited with code %d", exit->code);
    if (evidence == EVIDENCE_LOST_A_PEER)
        buffer_add_text(&text, " after waiting for a peer or losing it; no rank failed by itself, "
                               "so look for a stuck rank or a network fault");
    return buffer_take(&text);
}

static char *details(int rank, const char *host, const struct rank_exit *exit)
{
    struct buffer text = {0};
    struct strv lines = {0};
    strv_split(&lines, exit->last_words, "\n");
    if (lines.count)
        buffer_printf(&text, "the end of rank %d's output:\n", rank);
    for (size_t i = 0; i < lines.count; i++)
        buffer_printf(&text, "  | %s\n", lines.items[i]);
    if (*exit->log_path)
        buffer_printf(&text, "its logs: %s:%s\n", host, exit->log_path);
    strv_free(&lines);
    return buffer_take(&text);
}

void verdict_add_exit(struct verdict *verdict, int64_t now_ms, int node, const char *host, int rank,
                      const struct rank_exit *exit)
{
    enum evidence evidence = weigh(exit);
    if (evidence == EVIDENCE_NONE)
        return;
    bool has_own_status = evidence != EVIDENCE_LEFT_EARLY && evidence != EVIDENCE_WAS_FAILING;
    struct suspect suspect = {
        .evidence = evidence,
        .since_ms = now_ms - (exit->was_failing ? exit->failing_for_ms : 0),
        .node = node,
        .exit_code = !has_own_status ? 1
                     : exit->signal  ? 128 + exit->signal
                                     : exit->code,
        .headline = headline(evidence, host, rank, exit),
        .details = details(rank, host, exit),
    };
    keep_stronger(evidence == EVIDENCE_LEFT_EARLY ? &verdict->first_to_finish : &verdict->cause,
                  suspect);
}

void verdict_add_node(struct verdict *verdict, int64_t since_ms, int node, const char *headline)
{
    keep_stronger(&verdict->cause,
                  (struct suspect){EVIDENCE_FAILED, since_ms, node, EXIT_OWN_FAILURE,
                                   xstrdup(headline), xstrdup("")});
}

void verdict_add_hang(struct verdict *verdict, int64_t since_ms, int node, const char *headline)
{
    keep_stronger(&verdict->cause, (struct suspect){EVIDENCE_FAILED, since_ms, node, EXIT_HUNG,
                                                    xstrdup(headline), xstrdup("")});
}

const struct suspect *verdict_cause(const struct verdict *verdict)
{
    /* The peers of a rank that is on its way out may exit before it does. */
    if (verdict->cause.evidence == EVIDENCE_LOST_A_PEER && verdict->first_to_finish.evidence)
        return &verdict->first_to_finish;
    return verdict->cause.evidence ? &verdict->cause : NULL;
}

void verdict_clear(struct verdict *verdict)
{
    suspect_clear(&verdict->cause);
    suspect_clear(&verdict->first_to_finish);
}

static bool contains_any(const char *text, const char *const *parts)
{
    for (; *parts; parts++)
        if (strcasestr(text, *parts))
            return true;
    return false;
}

bool verdict_blames_a_peer(const char *last_words)
{
    static const char *const certain[] = {"lost a peer",           "ncclRemoteError",
                                          "remote process exited", "collective operation timeout",
                                          "DistNetworkError",      NULL};
    /* A download can be reset by its peer too, so these count only beside a library's name. */
    static const char *const libraries[] = {"gloo", "nccl", "c10d", "TCPStore", NULL};
    static const char *const symptoms[] = {
        "closed by peer",    "closed by remote peer", "reset by peer",
        "Broken pipe",       "Socket closed",         "Connection refused",
        "Timed out waiting", "unexpectedly closed",   NULL};
    struct strv lines = {0};
    strv_split(&lines, last_words, "\n");
    bool blames = false;
    for (size_t i = 0; i < lines.count && !blames; i++)
        blames =
            contains_any(lines.items[i], certain) ||
            (contains_any(lines.items[i], libraries) && contains_any(lines.items[i], symptoms));
    strv_free(&lines);
    return blames;
}

bool verdict_shows_failure(const void *output, size_t length)
{
    static const char *const signs[] = {"Traceback (most recent call last)", "Fatal Python error",
                                        "terminate called"};
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (memmem(output, length, signs[i], strlen(signs[i])))
            return true;
    return false;
}
