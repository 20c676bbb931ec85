/* An input is a job's events.jsonl, as `ddlaunch status` reads and shows it. */
#include "launcher/cli/status.h"
#include "launcher/cli/status_view.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static FILE *nowhere;
    if (!nowhere)
        REQUIRE(nowhere = freopen("/dev/null", "w", stdout));
    char *folder = fuzz_folder_make();
    fuzz_folder_put(folder, "events.jsonl", data, size);
    json_t *job = status_read(folder, true, &(struct error){0});
    if (job) {
        REQUIRE(json_is_string(json_object_get(job, "state")));
        status_view_print(job);
    }
    json_decref(job);
    status_print_list(&(struct strv){(char *[]){folder, NULL}, 1}, size % 2);
    fuzz_folder_remove(folder);
    return 0;
}
