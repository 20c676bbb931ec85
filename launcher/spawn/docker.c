#include "launcher/spawn/docker.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"

#define AGENT_IN_CONTAINER "/.ddagent"
#define RDMA_DEVICES "/dev/infiniband"

static bool user_gives(const struct docker_run *run, const char *pattern)
{
    for (size_t i = 0; i < run->arguments->count; i++)
        if (fnmatch(pattern, run->arguments->items[i], FNM_EXTMATCH) == 0)
            return true;
    return false;
}

/* `mount` is the value of --volume or of --mount. */
static bool has_target(const char *mount, const char *target)
{
    struct strv parts = {0};
    strv_split(&parts, mount, ":,");
    bool has = false;
    for (size_t i = 0; i < parts.count && !has; i++) {
        const char *part = parts.items[i];
        if (fnmatch("@(target|dst|destination)=*", part, FNM_EXTMATCH) == 0)
            part = strchr(part, '=') + 1;
        else if (i != 1)
            continue;
        has = text_starts_with(part, target) &&
              !part[strlen(target) + strspn(part + strlen(target), "/")];
    }
    strv_free(&parts);
    return has;
}

/* Docker refuses two mounts at one place. */
static bool user_mounts(const struct docker_run *run, const char *target)
{
    for (char *const *word = run->arguments->items; word && *word; word++) {
        const char *value = NULL;
        if (fnmatch("@(-v|--volume|--mount)", *word, FNM_EXTMATCH) == 0)
            value = word[1];
        else if (fnmatch("--@(volume|mount)=*", *word, FNM_EXTMATCH) == 0)
            value = strchr(*word, '=') + 1;
        else if (text_starts_with(*word, "-v"))
            value = *word + strlen("-v");
        if (value && has_target(value, target))
            return true;
    }
    return false;
}

/* Docker reads the option as a line of CSV. */
static void add_field(struct buffer *option, const char *key, const char *value)
{
    buffer_printf(option, ",\"%s=", key);
    for (; *value; value++)
        buffer_printf(option, "%s%c", *value == '"' ? "\"" : "", *value);
    buffer_add_text(option, "\"");
}

static void add_mount(struct strv *argv, const char *source, const char *target, bool is_readonly)
{
    struct buffer option = {0};
    buffer_printf(&option, "--mount=type=bind%s", is_readonly ? ",readonly" : "");
    add_field(&option, "source", source);
    add_field(&option, "target", target);
    strv_take(argv, buffer_take(&option));
}

/* Under a rootless engine the container's root is the user. */
static void add_user(const struct docker_run *run, struct strv *argv)
{
    strv_take(argv, run->is_rootless ? xstrdup("--user=0:0")
                                     : xasprintf("--user=%u:%u", getuid(), getgid()));
    if (run->is_rootless || getuid() == 0)
        return;
    gid_t *groups = xcalloc(NGROUPS_MAX, sizeof *groups);
    for (int i = 0, count = getgroups(NGROUPS_MAX, groups); i < count; i++)
        strv_take(argv, xasprintf("--group-add=%u", groups[i]));
    free(groups);
    /* The image has no such account, and PyTorch wants a name and a place for its caches. */
    strv_take(argv, xasprintf("--env=USER=%s", getenv("USER") ? getenv("USER") : "user"));
    strv_add(argv, "--env=HOME=/tmp");
}

/* The toolkit opens the devices behind systemd's back, so a `systemctl daemon-reload` would take
 * them from the running container, and every restart would fail. Those that Docker knows of stay.
 */
static void add_gpus(const struct docker_run *run, struct strv *argv)
{
    strv_take(argv, strcmp(run->gpus, "all") == 0 ? xstrdup("--gpus=all")
                                                  : xasprintf("--gpus=\"device=%s\"", run->gpus));
    for (size_t i = 0; i < run->gpu_devices.count; i++)
        strv_take(argv, xasprintf("--device=%s", run->gpu_devices.items[i]));
}

static void add_hardware(const struct docker_run *run, struct strv *argv)
{
    /* An engine whose default runtime is NVIDIA's would give a CUDA image every GPU. */
    if (!run->gpus && !user_gives(run, "--@(gpus|runtime)*"))
        strv_add(argv, "--env=NVIDIA_VISIBLE_DEVICES=void");
    else if (!user_gives(run, "--gpus*") && run->gpus)
        add_gpus(run, argv);
    if (run->cpus)
        strv_take(argv, xasprintf("--cpuset-cpus=%s", run->cpus));
    if (!user_gives(run, "--net?(work)?(=*)"))
        strv_add(argv, "--network=host");
    /* As large as a host's usually is, but it goes with the container. */
    strv_take(argv,
              xasprintf("--shm-size=%ld", sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE)));
    if (!run->limits_memlock)
        strv_add(argv, "--ulimit=memlock=-1");
    if (access(RDMA_DEVICES, F_OK) == 0)
        strv_add(argv, "--device=" RDMA_DEVICES);
}

void docker_run_command(const struct docker_run *run, struct strv *argv)
{
    /* The log would be a second copy of all that the agent says. */
    strv_split(argv,
               "docker run --interactive --rm --log-driver=none --label=ddlaunch "
               "--entrypoint=" AGENT_IN_CONTAINER,
               " ");
    strv_take(argv, xasprintf("--name=%s", run->name));
    strv_take(argv, xasprintf("--workdir=%s", run->workdir));
    add_mount(argv, run->agent_path, AGENT_IN_CONTAINER, true);
    for (size_t i = 0; i < run->folders.count; i++)
        if (!user_mounts(run, run->folders.items[i]))
            add_mount(argv, run->folders.items[i], run->folders.items[i], false);
    for (size_t i = 0; i < run->variables.count; i++)
        strv_take(argv, xasprintf("--env=%s", run->variables.items[i]));
    add_user(run, argv);
    add_hardware(run, argv);
    strv_add_all(argv, run->arguments->items);
    strv_add(argv, run->image);
}

void docker_run_free(struct docker_run *run)
{
    strv_free(&run->folders);
    strv_free(&run->variables);
    strv_free(&run->gpu_devices);
    free(run->gpus);
    free(run->cpus);
}

bool docker_refuses_memlock(const char *words)
{
    return strstr(words, "error setting rlimit");
}

/* The agent's file and the folder of the logs are private to the user who logged in. */
bool docker_shuts_user_out(const struct docker_run *run, const char *words)
{
    return user_gives(run, "@(--user?(=*)|-u*)") &&
           fnmatch("*@(" AGENT_IN_CONTAINER "|working directory|logs)*permission denied*", words,
                   FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

char *docker_explain(const char *words, const char *image)
{
    static const struct {
        const char *pattern, *meaning;
    } known[] = {
        {"*permission denied*@(docker.sock|daemon socket|docker API)*",
         "you may not use Docker here: ask to be added to the group docker"},
        {"*@(Cannot connect to the Docker daemon|failed to connect to the docker API)*",
         "the Docker engine is not running, or DOCKER_HOST names the wrong one"},
        {"*@(could not select device driver|failed to discover GPU vendor)*",
         "Docker cannot give GPUs to containers: install the NVIDIA Container Toolkit"},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (fnmatch(known[i].pattern, words, FNM_EXTMATCH | FNM_CASEFOLD) == 0)
            return xstrdup(known[i].meaning);
    return xasprintf("cannot run the image %s: %s", image, words);
}
