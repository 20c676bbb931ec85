/* Names ranks that are steadily slower than the others with their model of GPU.
 *
 * All ranks have the same step time, so what is compared is the time before the collective, for
 * each unit of work where that is known. The run is cut into blocks of a few seconds. A rank is
 * slow when its lag over the last blocks is both large and far beyond its own scatter, which uneven
 * data is not. */
#pragma once

#include "launcher/core/scene.h"

/* `*said_model` outlives the attempt, since a slower model is mentioned once in a job. */
struct stragglers *stragglers_create(const struct scene *scene, bool *said_model);
/* Accepts NULL. */
void stragglers_destroy(struct stragglers *stragglers);
void stragglers_judge(struct stragglers *stragglers, int64_t now_ms);
