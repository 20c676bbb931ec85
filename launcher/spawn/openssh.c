#include "launcher/spawn/openssh.h"

#include <stdlib.h>
#include <string.h>

#include "launcher/os/process.h"
#include "launcher/spawn/tail.h"

/* ssh's name for a peer behind ProxyJump or ProxyCommand. */
#define PROXIED_PEER "UNKNOWN port 65535"

void openssh_argv(const struct openssh_call *call, struct strv *argv)
{
    const struct destination *destination = call->destination;
    strv_add_all(argv,
                 (char *[]){"ssh", call->log_path ? "-E" : NULL, (char *)call->log_path, NULL});
    if (!call->replace_defaults)
        strv_add_all(argv, (char *[]){"-a", "-x", "-T", "-oRemoteCommand=none", NULL});
    /* Of two -o the first wins, and of two flags the last. */
    strv_add_all(argv, call->arguments);
    if (call->connect_timeout_ms)
        strv_take(argv, xasprintf("-oConnectTimeout=%lld",
                                  (long long)(call->connect_timeout_ms + 999) / 1000));
    if (destination->user)
        strv_add_all(argv, (char *[]){"-l", (char *)destination->user, NULL});
    if (destination->port)
        strv_take(argv, xasprintf("-p%d", destination->port));
    strv_add(argv, "--");
    if (destination->host)
        strv_add(argv, destination->host);
    if (call->command)
        strv_add(argv, call->command);
}

bool openssh_is_stock_or_absent(void)
{
    char *found = process_find_program("ssh", getenv("PATH"));
    char *path = found ? realpath(found, NULL) : NULL;
    bool stock = !path || strcmp(path, "/usr/bin/ssh") == 0;
    free(found);
    free(path);
    return stock;
}

bool openssh_says_dropped(const char *text)
{
    return strstr(text, "_exchange_identification: ") ||
           (strstr(text, "banner exchange: ") && strstr(text, ": Broken pipe")) ||
           text_starts_with(text, "Connection closed by ") ||
           strstr(text, "\nConnection closed by ");
}

/* A proxy that fails for good looks like a drop too; its own words tell the difference. */
bool openssh_was_turned_away(const char *log, const char *errors)
{
    return openssh_says_dropped(log) &&
           (!strstr(log, PROXIED_PEER) || !*errors || openssh_says_dropped(errors));
}

bool openssh_timed_out_at_proxy(const char *log)
{
    return strstr(log, "timed out during banner exchange") != NULL;
}

char *openssh_explain(const struct buffer *log, const struct buffer *errors, bool logged_in)
{
    bool proxy_knows = strstr(buffer_text(log), PROXIED_PEER) && errors->length;
    char *words = tail_summary(log->length && !proxy_knows ? log : errors), *why;
    if (logged_in && !log->length)
        why = xasprintf("killed by a signal, or the ssh connection was lost%s%s",
                        *words ? ": " : "", words);
    else if (!*words)
        why = xstrdup("ssh exited with status 255");
    else if (strcmp(words, "Host key verification failed.") == 0)
        why = xasprintf("%s Its key is not known: log in once with ssh to check it.", words);
    else
        why = xstrdup(words);
    free(words);
    return why;
}

void openssh_find_key_warnings(const char *text, struct strv *warnings)
{
    struct strv lines = {0};
    strv_split(&lines, text, "\r\n");
    for (size_t i = 0; i < lines.count; i++) {
        const char *line = lines.items[i];
        if (text_starts_with(line, "Warning: Permanently added "))
            strv_add(warnings, line);
        else if (strstr(line, "REMOTE HOST IDENTIFICATION HAS CHANGED"))
            strv_add(warnings, "Warning: a host key has changed, and the ssh configuration "
                               "allows it (StrictHostKeyChecking no)");
    }
    strv_free(&lines);
}
