/* Going on from the newest sound checkpoint on any node. */
#pragma once

#include "trainer/run/checkpoint.h"
#include "trainer/run/run.h"

/* All ranks call this together, and all get the same checkpoint, which stays empty for a new run.
 * Fails, having changed nothing, if --out holds anything that this run would wrongly overwrite. */
int resume_find(struct run *run, struct checkpoint *checkpoint, struct error *error);
/* After run_load. */
void resume_restore(struct run *run, const struct checkpoint *checkpoint);
