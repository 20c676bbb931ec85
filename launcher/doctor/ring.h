/* Each node tests its link to the next, over the interface and the kind of port that ranks will
 * use: the route, the firewall, the clocks' difference, and whether and how fast large packets
 * pass. */
#pragma once

#include <jansson.h>

#include "base/address.h"
#include "base/error.h"

/* Adds the chosen interface to the report. Returns a listening socket on it, or -1. */
int ring_listen(json_t *report, struct error *error);
/* Serves the node before this one while testing the next, and adds "link" to the report. */
void ring_test(json_t *report, int listener, struct address next, int port);
