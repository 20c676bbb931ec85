/* Wan 2.1 from a diffusers folder, with clips from ddprepare, as a model family. */
#pragma once

#include "trainer/models/wan.h"

extern const struct family wan_family;
/* Unless the options say otherwise. */
extern const struct wan_objective wan_usual_objective;

/* Whether it is a diffusers pipeline, or one model of one. Opening it refuses all but Wan 2.1. */
bool wan_folder_is_diffusers(const char *folder);
