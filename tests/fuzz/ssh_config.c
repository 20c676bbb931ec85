/* An input is a ~/.ssh/config. What follows a form feed in it is a known_hosts file. */
#include <string.h>

#include "launcher/spawn/known_hosts.h"
#include "launcher/spawn/plan.h"
#include "tests/fuzz/fuzz.h"

static void make_plan(const struct config_file *config, char *home, struct destination destination)
{
    struct plan plan = {0};
    if (plan_make(&plan, config, &(struct local_user){"me", home}, &destination,
                  &(struct error){0}) == 0)
        REQUIRE(plan.host_name && plan.user && plan.known_as && plan.port > 0 &&
                plan.port <= UINT16_MAX && plan.alive_seconds >= 0);
    plan_free(&plan);
    plan_look_up(config, &(struct local_user){"me", home}, &destination, "proxyjump");
}

static void read_config(const char *text)
{
    char *home = fuzz_folder_make();
    struct config_file config = {0};
    fuzz_folder_put(home, ".ssh/config", text, strlen(text));
    config_file_read_defaults(&config, home);
    struct config_file users_alone = {config.directives, 1};
    make_plan(&users_alone, home, (struct destination){.host = "node1"});
    make_plan(&users_alone, home, (struct destination){"Gpu.example", "you", 2222});
    config_file_free(&config);
    fuzz_folder_remove(home);
}

static void read_known_hosts(const char *text)
{
    struct known_hosts known = {0};
    struct strv files = {(char *[]){(char *)fuzz_file(text, strlen(text)), NULL}, 1};
    if (known_hosts_read(&known, &files, "node1", &(struct error){0}) == 0) {
        REQUIRE(known.count);
        free(known_hosts_algorithms(&known));
    }
    known_hosts_free(&known);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = xstrndup((const char *)data, size), *known = text;
    strsep(&known, "\f");
    /* An Include must not name other files of this machine. */
    if (!strcasestr(text, "include") || (!strchr(text, '/') && !strstr(text, "..")))
        read_config(text);
    if (known)
        read_known_hosts(known);
    free(text);
    return 0;
}
