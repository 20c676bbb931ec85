#include <string.h>

#include "hostfiles/deepspeed.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct strv templates = {0}, env = {0};
    setenv("DS_ENV_FILE", fuzz_file(data, size), 1);
    if (deepspeed_env_read(&templates, &(struct error){0}) == 0) {
        deepspeed_env_apply(&templates, &env);
        REQUIRE(env.count == templates.count);
        for (size_t i = 0; i < env.count; i++)
            REQUIRE(strchr(env.items[i], '=') > env.items[i]);
    }
    strv_free(&templates);
    strv_free(&env);
    return 0;
}
