/* Warns of what would trip NCCL in a container that was set up with Docker's defaults. */
#pragma once

#include "launcher/agent/prepare.h"

void surroundings_check(const struct prepared *node);
