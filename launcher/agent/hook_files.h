/* The private folder that holds the ranks' heartbeat pipes and the Python hook. */
#pragma once

#include <stdbool.h>

#include "base/error.h"

/* The caller removes the folder and frees its name. */
char *hook_files_create(bool with_hook, struct error *error);
