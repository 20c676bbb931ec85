#include <string.h>

#include "hostfiles/hostlist.h"
#include "tests/fuzz/fuzz.h"

static void check_folding(const struct strv *names)
{
    struct strv again = {0};
    char *folded = hostlist_fold(names);
    REQUIRE(hostlist_expand(folded, &again, &(struct error){0}) == 0);
    REQUIRE(again.count == names->count && names->count <= HOSTLIST_LIMIT);
    for (size_t i = 0; i < names->count; i++) {
        REQUIRE(strcmp(names->items[i], again.items[i]) == 0);
        REQUIRE(names->items[i][0] != '-' && !strpbrk(names->items[i], " \n;$`'\"@[],"));
    }
    free(folded);
    strv_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *list = xstrndup((const char *)data, size);
    struct strv names = {0};
    if (hostlist_expand(list, &names, &(struct error){0}) == 0)
        check_folding(&names);
    strv_free(&names);
    free(list);
    return 0;
}
