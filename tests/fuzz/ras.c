/* An input is the answer of NCCL's RAS service. */
#include "launcher/agent/ras.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct interface loopback = {.name = "lo", .address = ADDRESS_LOOPBACK};
    struct buffer found = {0};
    char *text = xstrndup((const char *)data, size);
    ras_parse(text, &(struct node_info){.interfaces = &loopback, .interface_count = 1}, &found);
    const struct ras_process *processes = (void *)found.data;
    for (size_t i = 0; i < found.length / sizeof *processes; i++)
        REQUIRE(processes[i].collectives >= 0 && (!i || processes[i].pid != processes[0].pid));
    buffer_free(&found);
    free(text);
    return 0;
}
