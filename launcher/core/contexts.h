/* Which GPU each of a node's ranks works on, and which hold a context on another rank's as well. */
#pragma once

#include "rendezvous/vitals.h"

/* `used_mib` is [rank][GPU], 0 where the rank has no context. Fills in the ranks' GPU fields. */
void contexts_assign(struct vitals *vitals, const int64_t *used_mib);
