/* Which of the caller's environment reaches the ranks. On this machine they inherit all of it. */
#include "launcher/cli/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "hostfiles/deepspeed.h"
#include "launcher/core/rank_env.h"
#include "launcher/os/process.h"

static int add_given(struct strv *given, const char *request, struct error *error)
{
    size_t length = strcspn(request, "=");
    if (!length)
        return error_set(error, "--env needs a name");
    const char *value = request[length] ? request + length + 1 : getenv(request);
    if (!value)
        return error_set(error, "--env %s: you have no such variable", request);
    char *assignment = xasprintf("%.*s=%s", (int)length, request, value);
    strv_putenv(given, assignment);
    free(assignment);
    return 0;
}

static void carry(struct job *job)
{
    for (char **variable = environ; *variable; variable++) {
        char *name = xstrndup(*variable, strcspn(*variable, "="));
        enum travel travel = rank_env_travel(name);
        if (travel != TRAVEL_NEVER)
            strv_add(travel == TRAVEL_ALWAYS ? &job->carried_env : &job->place_env, *variable);
        free(name);
    }
}

int settings_environment(const struct flags *flags, struct launch *launch, struct error *error)
{
    struct job *job = &launch->job;
    const struct strv *requests = &flags->values[FLAG_ENV];
    for (size_t i = 0; i < requests->count; i++)
        if (add_given(&job->given_env, requests->items[i], error) < 0)
            return -1;
    /* ddtrain lies beside this program, wherever that was run from. */
    const char *path = getenv("PATH") ? getenv("PATH") : "/usr/local/bin:/usr/bin:/bin";
    char *trainer = process_find_program("ddtrain", path);
    bool needs_home = !trainer && strcmp(flags->command.items[0], "ddtrain") == 0;
    free(trainer);
    if (launch->spawner == SPAWNER_SSH || needs_home)
        job->caller_path =
            needs_home ? arena_printf(&launch->arena, "%s:%s", path, launch->home) : path;
    if (launch->spawner != SPAWNER_SSH && !job->image)
        return 0;
    carry(job);
    char *python = process_find_program("python3", path);
    job->caller_python = arena_strdup(&launch->arena, python);
    free(python);
    return deepspeed_env_read(&job->template_env, error);
}
