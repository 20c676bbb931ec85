#include "launcher/core/dry_run.h"

#include <stdlib.h>
#include <string.h>

static const char MASK[] = "********";

static void add_quoted(struct buffer *text, const char *word)
{
    static const char PLAIN[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+=.,:/@%";
    if (*word && !word[strspn(word, PLAIN)]) {
        buffer_add_text(text, word);
        return;
    }
    buffer_add_text(text, "'");
    for (; *word; word++)
        buffer_add(text, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    buffer_add_text(text, "'");
}

void dry_run_add_command(struct buffer *text, const struct strv *argv)
{
    bool hides_next = false;
    for (size_t i = 0; i < argv->count; i++) {
        const char *word = argv->items[i], *equals = strchr(word, '=');
        char *name = xstrndup(word, strcspn(word, "="));
        bool is_secret = (*word == '-' || equals) && rank_env_looks_secret(name);
        buffer_add_text(text, " ");
        if (hides_next)
            buffer_add_text(text, MASK);
        else if (is_secret && equals)
            buffer_printf(text, "%s=%s", name, MASK);
        else
            add_quoted(text, word);
        hides_next = is_secret && !equals && !hides_next;
        free(name);
    }
}

/* Any variable that the user passes along may be a secret, unless it is of a kind that we know. */
static void add_variable(struct buffer *text, const struct rank_env_facts *facts,
                         const struct strv *before, const char *assignment)
{
    const struct job *job = facts->job;
    char *name = xstrndup(assignment, strcspn(assignment, "="));
    const char *value = assignment + strlen(name) + (assignment[strlen(name)] == '=');
    const char *old = strv_getenv(before, name);
    bool is_ours = !old || strcmp(old, value) != 0;
    bool is_known = text_starts_with(name, "NCCL_") || text_starts_with(name, "GLOO_") ||
                    text_starts_with(name, "CUDA_") || strcmp(name, "PATH") == 0 ||
                    rank_env_travel(name) != TRAVEL_NEVER;
    if (is_ours || is_known || strv_getenv(&job->given_env, name) ||
        strv_getenv(&job->template_env, name)) {
        buffer_printf(text, "    %s=", name);
        if ((is_ours || is_known) && !rank_env_looks_secret(name))
            add_quoted(text, value);
        else
            buffer_add_text(text, MASK);
        buffer_add_text(text, "\n");
    }
    free(name);
}

char *dry_run_describe(const struct rank_env_facts *facts, const char *workdir,
                       const struct strv *argv, const struct strv *env)
{
    struct buffer text = {0};
    int first = facts->placement->first_rank;
    buffer_printf(&text, "%s: rank%s %d", facts->job->host, facts->slots > 1 ? "s" : "", first);
    if (facts->slots > 1)
        buffer_printf(&text, "-%d", first + facts->slots - 1);
    buffer_printf(&text, " of %d\n  interface: %s\n  directory: %s\n  command:",
                  facts->placement->world_size, facts->interface, workdir);
    dry_run_add_command(&text, argv);
    buffer_printf(&text, "\n  environment of rank %d:\n", first);
    struct strv full = {0};
    strv_add_all(&full, env->items);
    rank_env_for_node(&full, facts);
    rank_env_for_rank(&full, facts, 0);
    strv_sort(&full);
    for (size_t i = 0; i < full.count; i++)
        add_variable(&text, facts, env, full.items[i]);
    strv_free(&full);
    return buffer_take(&text);
}
