/* An input is a host file. What follows a form feed in it is a filter in DeepSpeed's syntax. */
#include <string.h>

#include "hostfiles/deepspeed.h"
#include "tests/fuzz/fuzz.h"

static void check_hosts(const struct hosts *hosts)
{
    REQUIRE(hosts->count > 0);
    for (const struct host *host = hosts->items; host < hosts->items + hosts->count; host++) {
        REQUIRE(host->name[0] && host->name[0] != '-' && !strpbrk(host->name, " ;$@="));
        REQUIRE(!host->user || (host->user[0] != '-' && !strpbrk(host->user, " ;$=")));
        REQUIRE(host->slots >= 0 && host->slots <= HOSTS_SLOTS_LIMIT);
        REQUIRE(!host->gpus || host->gpus[0]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* The input must not name other files of this machine. */
    if (memmem(data, size, "#include", strlen("#include")))
        return 0;
    const uint8_t *mark = memchr(data, '\f', size);
    size_t file_size = mark ? (size_t)(mark - data) : size;
    char *filter = mark ? xstrndup((const char *)mark + 1, size - file_size - 1) : NULL;
    struct hosts hosts = {0};
    struct error error;
    if (hosts_read_file(&hosts, fuzz_file(data, file_size), &error) == 0) {
        check_hosts(&hosts);
        if (filter &&
            (size % 2 ? deepspeed_include : deepspeed_exclude)(&hosts, filter, &error) == 0)
            check_hosts(&hosts);
    }
    hosts_free(&hosts);
    free(filter);
    return 0;
}
