#include "hostfiles/slurm.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct slurm_job job;
    char *text = xstrndup((const char *)data, size);
    if (slurm_job_parse(text, &job, &(struct error){0}) == 0) {
        REQUIRE(job.state);
        for (size_t i = 0; i < job.nodes.count; i++)
            REQUIRE(job.nodes.items[i].allocated_gpus >= 0 &&
                    job.nodes.items[i].allocated_gpus <= HOSTS_SLOTS_LIMIT);
    }
    slurm_job_free(&job);
    free(text);
    return 0;
}
