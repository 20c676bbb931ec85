#include "launcher/spawn/hop.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/number.h"
#include "hostfiles/hostlist.h"
#include "launcher/spawn/openssh.h"
#include "launcher/spawn/piped.h"
#include "launcher/spawn/tail.h"

/* Not TMPDIR: the path goes through a shell, and must fit a socket's address. */
#define FOLDER_TEMPLATE "/tmp/ddlaunch-hop-XXXXXX"

struct hop {
    LIST_ENTRY(hop) link;
    char *route; /* ProxyJump's value */
    char folder[sizeof FOLDER_TEMPLATE];
    char *socket_path;
    struct piped *master; /* NULL once it has ended */
    struct buffer words;
    int users;
    bool is_retired, has_told;
};

static void hop_destroy(struct hop *hop)
{
    struct error unused;
    LIST_REMOVE(hop, link);
    piped_destroy(hop->master);
    if (hop->socket_path)
        file_remove_tree(hop->folder, &unused);
    buffer_free(&hop->words);
    free(hop->socket_path);
    free(hop->route);
    free(hop);
}

void hops_free(struct hops *hops)
{
    for (struct hop *hop = LIST_FIRST(&hops->items), *next; hop; hop = next) {
        next = LIST_NEXT(hop, link);
        hop_destroy(hop);
    }
}

static void data_cb(void *context, enum piped_stream stream, const char *bytes, size_t length)
{
    (void)stream;
    struct hop *hop = context;
    if (!hop->has_told) /* what follows is about single hosts, which report for themselves */
        tail_add(&hop->words, bytes, length);
}

static void exited_cb(void *context, int wait_status)
{
    (void)wait_status;
    struct hop *hop = context;
    piped_destroy(hop->master);
    hop->master = NULL;
    hop->is_retired = true;
    if (!hop->users)
        hop_destroy(hop);
}

/* Cuts up [user@]host[:port]. */
static bool parse_jump(char *text, struct destination *jump)
{
    char *at = strrchr(text, '@'), *host = at ? at + 1 : text;
    char *colon = (char *)hostlist_find_suffix(host);
    struct error unused;
    int64_t port = 0;
    if (colon && number_parse_int(colon + 1, 1, UINT16_MAX, &port, &unused) < 0)
        return false;
    if (at)
        *at = '\0';
    if (colon)
        *colon = '\0';
    host += *host == '[';
    host[strcspn(host, "]")] = '\0';
    *jump = (struct destination){host, at ? text : NULL, (int)port};
    return hostlist_is_plain_name(host, ":");
}

/* With a ControlPath the user has a master of their own, which may be logged in already. */
static bool has_no_master(const struct hops *hops, const struct destination *destination)
{
    const char *path = plan_look_up(hops->config, hops->local, destination, "controlpath");
    return path && strcmp(path, "none") == 0;
}

/* As ssh does, we log in to the route's last host by way of the others. */
static bool make_command(const struct hops *hops, const struct hop *hop, struct strv *argv)
{
    char *earlier = xstrdup(hop->route), *comma = strrchr(earlier, ',');
    char *arguments[] = {
        "-N", "-oControlMaster=yes", "-oControlPersist=no", "-oClearAllForwardings=yes",
        "-S", hop->socket_path,      comma ? "-J" : NULL,   earlier,
        NULL};
    struct destination jump;
    if (comma)
        *comma = '\0';
    bool is_fine = parse_jump(comma ? comma + 1 : earlier, &jump) && has_no_master(hops, &jump);
    if (is_fine)
        openssh_argv(&(struct openssh_call){.destination = &jump, .arguments = arguments}, argv);
    free(earlier);
    return is_fine;
}

static bool start_master(const struct hops *hops, struct hop *hop)
{
    static const struct piped_handlers handlers = {data_cb, exited_cb};
    struct strv argv = {0}, env = {0};
    struct error unused; /* each host's own ssh runs into it again */
    strv_add_all(&env, environ);
    prompts_route(hops->prompts, &env);
    bool has_started = make_command(hops, hop, &argv) &&
                       (hop->master = piped_create(hops->children, (struct piped_options){0},
                                                   &handlers, hop, &unused)) &&
                       piped_start(hop->master, argv.items, env.items, &unused) == 0;
    strv_free(&argv);
    strv_free(&env);
    return has_started;
}

static struct hop *hop_create(struct hops *hops, const char *route)
{
    struct hop *hop = xcalloc(1, sizeof *hop);
    *hop = (struct hop){.route = xstrdup(route), .folder = FOLDER_TEMPLATE};
    LIST_INSERT_HEAD(&hops->items, hop, link);
    if (mkdtemp(hop->folder))
        hop->socket_path = xasprintf("%s/master", hop->folder);
    if (hop->socket_path && start_master(hops, hop))
        return hop;
    hop_destroy(hop);
    return NULL;
}

/* Tokens and URIs in a route are left to ssh. */
static const char *find_route(const struct hops *hops, const struct destination *destination)
{
    const char *route = plan_look_up(hops->config, hops->local, destination, "proxyjump");
    return route && strcasecmp(route, "none") != 0 && hostlist_is_plain_name(route, "@:,[]") &&
                   has_no_master(hops, destination)
               ? route
               : NULL;
}

struct hop *hop_join(struct hops *hops, const struct destination *destination)
{
    const char *route = find_route(hops, destination);
    if (!route)
        return NULL;
    struct hop *hop = LIST_FIRST(&hops->items);
    while (hop && (hop->is_retired || strcmp(hop->route, route) != 0))
        hop = LIST_NEXT(hop, link);
    if (hop || (hop = hop_create(hops, route)))
        hop->users++;
    return hop;
}

void hop_leave(struct hop *hop, bool has_failed)
{
    if (!hop)
        return;
    hop->is_retired |= has_failed;
    if (--hop->users == 0 && hop->is_retired)
        hop_destroy(hop);
}

/* ssh gives the socket its name once it is logged in and listening. */
enum hop_state hop_state(const struct hop *hop)
{
    return !hop->master                          ? HOP_CLOSED
           : access(hop->socket_path, F_OK) == 0 ? HOP_OPEN
                                                 : HOP_LOGGING_IN;
}

char *hop_take_words(struct hop *hop)
{
    hop->has_told = true;
    return buffer_take(&hop->words);
}

/* The inner ProxyCommand keeps it from dialling by itself if the master is gone. */
char *hop_option(const struct hop *hop)
{
    return xasprintf("-oProxyCommand=ssh -q -F /dev/null -oProxyCommand=false -S %s "
                     "-W '[%%h]:%%p' hop",
                     hop->socket_path);
}
