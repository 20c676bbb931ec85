/* The newest vitals of each host, with a minute of history, for `ddlaunch status`. */
#pragma once

#include <jansson.h>

#include "launcher/keeper/launch.h"

struct board *board_create(const struct hosts *hosts);
void board_destroy(struct board *board);

/* For CHANNEL_VITALS. `host` is an index into the hosts. */
void board_take(struct board *board, size_t host, const struct channel_message *message);
/* An array with an object for each rank of the attempt that has been heard of. */
json_t *board_ranks(const struct board *board, int attempt);
