/* Names ranks that are stopped or stuck in the kernel, and those that the others are waiting for.
 *
 * In a synchronous job all ranks stall together. The culprit is the one that is not waiting. */
#pragma once

#include "launcher/core/job.h"
#include "launcher/core/scene.h"
#include "launcher/core/verdict.h"

/* Trouble that comes and goes, such as a long evaluation, is told again only when it is worse. */
struct episode {
    struct rank_set ranks; /* those last named */
    int64_t longest_ms;
    bool is_open;
};

/* Zeroed at the start of an attempt. */
struct hangs {
    struct episode stopped, in_kernel, awaited;
};

/* Past the policy's hang timeout, the culprit goes into the verdict. */
void hangs_judge(struct hangs *hangs, const struct scene *scene, const struct policy *policy,
                 int64_t now_ms, struct verdict *verdict);
void hangs_free(struct hangs *hangs);
