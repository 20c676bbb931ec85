/* Turns the reports of `ddlaunch doctor`'s nodes into findings. Nodes with the same finding share
 * it. */
#pragma once

#include <jansson.h>

#include "base/strv.h"

/* An array of {check, level, hosts, text, cure}, where the level is "ok", "note" or "FAIL".
 * `nodes` is the array of reports, in ring order. `listed` is the hosts that were named, if any. */
json_t *diagnosis_make(const json_t *nodes, const struct strv *listed);
