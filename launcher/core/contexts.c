#include "launcher/core/contexts.h"

#include <limits.h>
#include <sys/param.h>

/* Where it holds the most; until it holds anything, the one of its own number. */
static int home_of(const int64_t *used_mib, int gpu_count, int local_rank)
{
    int home = local_rank < gpu_count ? local_rank : VITALS_UNKNOWN;
    for (int gpu = 0; gpu < gpu_count; gpu++)
        if (used_mib[gpu] > (home < 0 ? 0 : used_mib[home]))
            home = gpu;
    return home;
}

void contexts_assign(struct vitals *vitals, const int64_t *used_mib)
{
    int gpus = vitals->gpu_count;
    for (int rank = 0; rank < vitals->rank_count; rank++)
        vitals->ranks[rank].gpu = home_of(used_mib + rank * gpus, gpus, rank);
    for (int rank = 0; rank < vitals->rank_count; rank++) {
        struct rank_vitals *own = &vitals->ranks[rank];
        own->stray_gpu = VITALS_UNKNOWN;
        own->stray_mib = 0;
        for (int other = 0; other < vitals->rank_count; other++) {
            int gpu = vitals->ranks[other].gpu;
            if (gpu >= 0 && gpu != own->gpu && used_mib[other * gpus + gpu] &&
                used_mib[rank * gpus + gpu] > own->stray_mib) {
                own->stray_gpu = gpu;
                own->stray_mib = (int)MIN(used_mib[rank * gpus + gpu], INT_MAX);
            }
        }
    }
}
