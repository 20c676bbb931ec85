#include "launcher/core/diagnosis.h"

#include <math.h>
#include <string.h>

#include "base/buffer.h"
#include "hostfiles/hostlist.h"
#include "launcher/core/diagnosis_checks.h"

struct finding {
    const char *check, *text, *cure;
    enum level level;
    struct strv hosts;
};

static void add_finding(struct diagnosis *d, const char *host, struct finding news)
{
    size_t at = d->finding_count;
    for (size_t i = d->finding_count; i-- > 0 && strcmp(d->findings[i].check, news.check) == 0;)
        if (d->findings[i].level == news.level && strcmp(d->findings[i].text, news.text) == 0)
            at = i;
    if (at == d->finding_count) {
        d->findings = xreallocarray(d->findings, ++d->finding_count, sizeof *d->findings);
        d->findings[at] = news;
    }
    struct strv *hosts = &d->findings[at].hosts;
    if (!hosts->count || strcmp(hosts->items[hosts->count - 1], host) != 0)
        strv_add(hosts, host);
}

void diagnosis_add(struct diagnosis *d, const json_t *node, enum level level, const char *cure,
                   const char *format, ...)
{
    struct buffer text = {0};
    va_list args;
    va_start(args, format);
    buffer_vprintf(&text, format, args);
    va_end(args);
    add_finding(d, json_text_at(node, "host"),
                (struct finding){d->check,
                                 arena_strdup(&d->arena, buffer_text(&text)),
                                 level ? cure : NULL,
                                 level,
                                 {0}});
    buffer_free(&text);
}

const char *diagnosis_usual(const struct diagnosis *d, const char *const *texts)
{
    const char *usual = "";
    size_t most = 0;
    for (size_t i = 0; i < d->count && 2 * most <= d->count; i++) {
        size_t same = 0;
        for (size_t other = i; *texts[i] && other < d->count; other++)
            same += strcmp(texts[i], texts[other]) == 0;
        if (same > most) {
            most = same;
            usual = texts[i];
        }
    }
    return usual;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double diagnosis_median(struct diagnosis *d, const double *values, size_t count)
{
    double *known = arena_array(&d->arena, count + 1, sizeof *known);
    size_t length = 0;
    for (size_t i = 0; i < count; i++)
        if (!isnan(values[i]))
            known[length++] = values[i];
    qsort(known, length, sizeof *known, ascending);
    return length ? known[length / 2] : NAN;
}

/* Reports come in the order of the list. */
static void check_attendance(struct diagnosis *d, const struct strv *listed)
{
    for (size_t i = 0, at = 0; i < listed->count; i++) {
        const char *host = listed->items[i];
        bool has_report = strcmp(json_text_at(json_array_get(d->nodes, at), "host"), host) == 0;
        at += has_report;
        add_finding(d, host,
                    has_report ? (struct finding){.check = "launch", .text = "the agent started"}
                               : (struct finding){.check = "launch",
                                                  .text = "could not be examined",
                                                  .cure = "ddlaunch's message above says why",
                                                  .level = LEVEL_FAIL});
    }
}

json_t *diagnosis_make(const json_t *nodes, const struct strv *listed)
{
    static const char *const levels[] = {"ok", "note", "FAIL"};
    struct diagnosis d = {
        .nodes = nodes, .count = json_array_size(nodes), .has_host_list = listed->count > 1};
    check_attendance(&d, listed);
    diagnosis_of_network(&d);
    diagnosis_of_nodes(&d);
    json_t *findings = json_array();
    for (size_t i = 0; i < d.finding_count; i++) {
        struct finding *finding = &d.findings[i];
        char *hosts = hostlist_fold(&finding->hosts);
        json_array_append_new(findings,
                              json_pack("{ss ss so so ss?}", "check", finding->check, "level",
                                        levels[finding->level], "hosts", json_text(hosts), "text",
                                        json_text(finding->text), "cure", finding->cure));
        free(hosts);
        strv_free(&finding->hosts);
    }
    free(d.findings);
    arena_free(&d.arena);
    return findings;
}
