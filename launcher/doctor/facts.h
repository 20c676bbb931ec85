/* What a node can tell of itself alone: GPUs, software, RDMA, limits and disks. */
#pragma once

#include <jansson.h>

#include "launcher/os/children.h"

void facts_add(json_t *report, struct children *children);
