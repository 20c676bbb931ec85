/* What the ranks of `ddlaunch doctor` run: the agent's own file, with this flag. The first rank of
 * each node examines it, all ranks time ddtrain, and the reports meet in the job's store. */
#pragma once

#include <stdbool.h>

#define EXAMINE_FLAG "--examine"
/* Starts each line that holds a node's report, in JSON. */
#define EXAMINE_MARK "examined: "

/* Rank 0 prints the reports, or else each node's first rank. Returns the exit status. */
int examine_main(bool each_node_prints);
