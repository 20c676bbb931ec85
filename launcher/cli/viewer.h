/* The ddlaunch that the user sees: it shows what the keeper sends, and passes on signals and input.
 * It may block on its output for as long as the reader likes, since the keeper does not. */
#pragma once

enum viewer_role {
    VIEWER_OWNER,   /* started the job: its signals stop it, and its input is rank 0's */
    VIEWER_GUEST,   /* a signal ends only the viewer */
    VIEWER_STOPPER, /* asks for a stop, and waits for the end; Ctrl-C then does not wait */
};

enum { VIEWER_KEEPER_DIED = -1 };

/* Call before the keeper exists, so that no signal falls between. They wait for viewer_run. */
void viewer_hold_signals(void);
/* Returns the job's exit status. */
int viewer_run(int keeper_fd, enum viewer_role role);
