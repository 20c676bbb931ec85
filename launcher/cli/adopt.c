#include "launcher/cli/adopt.h"

#include <string.h>
#include <unistd.h>

#include "launcher/cli/run.h"
#include "launcher/cli/settings.h"
#include "launcher/keeper/record.h"

/* A host's newest agent replaces its earlier ones. */
static void add_agent(struct launch *launch, json_t *event)
{
    const char *name, *agent;
    json_t *user;
    int port;
    if (json_unpack(event, "{ss so si ss}", "host", &name, "user", &user, "port", &port, "agent",
                    &agent) < 0 ||
        !*agent)
        return;
    struct hosts *hosts = &launch->hosts;
    size_t at = 0;
    while (at < hosts->count &&
           (strcmp(hosts->items[at].name, name) != 0 || hosts->items[at].port != port))
        at++;
    if (at == hosts->count) {
        hosts->items = xreallocarray(hosts->items, ++hosts->count, sizeof *hosts->items);
        hosts->items[at] =
            (struct host){.name = xstrdup(name),
                          .user = json_is_string(user) ? xstrdup(json_string_value(user)) : NULL,
                          .port = port};
    }
    launch->adopted_agents[at] = arena_strdup(&launch->arena, agent);
}

static bool is_event(const json_t *event, const char *kind)
{
    const char *name = json_string_value(json_object_get(event, "event"));
    return name && strcmp(name, kind) == 0;
}

/* On a shared home, the keeper may be alive on another machine. Only a stop is worth a tussle. */
static bool may_adopt(const json_t *events, enum viewer_role role)
{
    char here[256] = "";
    gethostname(here, sizeof here - 1);
    const char *machine = json_string_value(json_object_get(json_array_get(events, 0), "machine"));
    return role == VIEWER_STOPPER || (machine && strcmp(machine, here) == 0);
}

bool adopt_may_run_on(const char *folder)
{
    struct error unused;
    json_t *events = record_read(folder, &unused);
    bool may_run_on = false;
    for (size_t i = 0; i < json_array_size(events); i++) {
        const json_t *event = json_array_get(events, i);
        if (is_event(event, "agent") || is_event(event, "end"))
            may_run_on = json_string_length(json_object_get(event, "agent")) > 0;
    }
    json_decref(events);
    return may_run_on;
}

int adopt_job(const char *folder, char **argv, enum viewer_role role, struct error *error)
{
    json_t *events = record_read(folder, error);
    if (!events)
        return -1;
    struct launch launch;
    int result = settings_defaults(&launch, error);
    const char *name = json_string_value(json_object_get(json_array_get(events, 0), "name"));
    launch.name = name ? name : "";
    launch.spawner = SPAWNER_SSH;
    launch.adopted_from = folder;
    launch.adopted_agents = arena_array(&launch.arena, json_array_size(events), sizeof(char *));
    launch.job.outlives_channel = true;
    for (size_t i = 0; i < json_array_size(events); i++)
        if (is_event(json_array_get(events, i), "agent"))
            add_agent(&launch, json_array_get(events, i));
    if (result == 0 && adopt_may_run_on(folder) && may_adopt(events, role))
        result = run_job(&launch, argv, role, error);
    settings_free(&launch);
    json_decref(events);
    return result < 0 ? -1 : 0;
}
